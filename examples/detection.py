"""Detection: torchvision v2 transforms each image with its boxes and labels from JSON fields."""

import torch
import torch.nn.functional as F
import toy
from torch import nn
from torchvision.transforms import v2

from ffcv_bridge import Joint, Loader

geometry = [v2.RandomResizedCrop(48, (0.4, 1)), v2.RandomHorizontalFlip()]
floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
aug = Joint(v2.Compose([*geometry, v2.SanitizeBoundingBoxes(), *floats]))
pipelines = {"image": [aug.image], "boxes": [aug.boxes], "labels": [aug.labels]}
loader = Loader("boxes.beton", 32, shuffle=True, seed=0, pipelines=pipelines)


def mark_centres(boxes, labels):
    """Return the training target: a grid per class, with 1 in each cell that has a box centre."""
    grid = torch.zeros(3, 12, 12)
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 8).long().T
    grid[labels, y, x] = 1
    return grid


torch.manual_seed(0)
model = nn.Sequential(toy.make_features(), nn.Conv2d(16, 3, 5, padding=2))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    losses = []
    for images, boxes, labels in loader:  # Boxes and labels are lists with one tensor per image.
        centres = torch.stack(list(map(mark_centres, boxes, labels)))
        losses.append(
            toy.learn(optimizer, F.binary_cross_entropy_with_logits(model(images), centres))
        )
    toy.report(epoch, losses)
