"""Detection in DETR's style: a function of image and target, and a collator that pads.

ffcv-bridge write files/instances.json padded.beton --images files/images
"""

import random

import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
import toy
from torch import nn

from ffcv_bridge import Joint, Loader, wrap


def augment(image, annotations):
    """Resize and flip the image. Boxes become centres and sizes, as shares of the image."""
    boxes = torch.tensor([each["bbox"] for each in annotations]) / torch.tensor(image.size * 2)
    boxes[:, :2] += boxes[:, 2:] / 2
    image = TF.resize(image, random.choice([48, 56, 64]))
    if random.random() < 0.5:
        image, boxes[:, 0] = TF.hflip(image), 1 - boxes[:, 0]
    labels = torch.tensor([each["category_id"] for each in annotations])
    return TF.to_tensor(image), {"boxes": boxes, "labels": labels}


def pad(images):
    """Return the padded batch, and a mask that is true on the padding."""
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    batch = torch.zeros(len(images), 3, height, width)
    is_padding = torch.ones(len(images), height, width, dtype=torch.bool)
    for row, image in enumerate(images):
        batch[row, :, : image.shape[1], : image.shape[2]] = image
        is_padding[row, : image.shape[1], : image.shape[2]] = False
    return batch, is_padding


aug = Joint(augment)
pipelines = {"image": [aug.image, wrap(pad, input="list")], "target": [aug.target]}
loader = Loader("padded.beton", 32, shuffle=True, seed=0, pipelines=pipelines)

torch.manual_seed(0)
features, head = toy.make_features(), nn.Linear(16, 4 + 4)  # One query: a class and a box.
optimizer = torch.optim.Adam([*features.parameters(), *head.parameters()], 0.01)
for epoch in range(3):
    losses = []
    for (images, is_padding), targets in loader:
        maps = features(images).masked_fill(is_padding[:, None, ::4, ::4], 0)
        logits, boxes = head(maps.amax((2, 3))).split(4, 1)
        loss = F.cross_entropy(logits, torch.stack([each["labels"][0] for each in targets]))
        loss += F.l1_loss(boxes.sigmoid(), torch.stack([each["boxes"][0] for each in targets]))
        losses.append(toy.learn(optimizer, loss))
    toy.report(epoch, losses)
