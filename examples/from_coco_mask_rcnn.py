"""A few steps of torchvision's Mask R-CNN, with its v2 transforms and its usual `collate_fn`.

ffcv-bridge write files/instances.json coco.beton --images files/images
"""

import torch
import toy
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, RandomSampler
from torchvision import tv_tensors
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms import v2

from ffcv_bridge import Dataset


def draw_mask(size, polygons):
    mask = Image.new("L", size)
    for polygon in polygons:
        ImageDraw.Draw(mask).polygon(polygon, 1)
    return v2.functional.pil_to_tensor(mask)


def augment(image, annotations):
    boxes, size = [each["bbox"] for each in annotations], image.size
    masks = [draw_mask(size, each["segmentation"]) for each in annotations]
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=size[::-1]),
        "labels": torch.tensor([each["category_id"] for each in annotations]),
        "masks": tv_tensors.Mask(torch.cat(masks)),
    }
    return steps(image, target)


steps = v2.Compose(
    [
        v2.ConvertBoundingBoxFormat("XYXY"),
        v2.RandomShortestSize([56, 64]),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
        v2.ToImage(),
        v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
        v2.ToPureTensor(),
    ]
)
dataset = Dataset("coco.beton", transforms=augment)
sampler = RandomSampler(dataset, num_samples=16)
loader = DataLoader(dataset, 4, sampler=sampler, collate_fn=lambda it: tuple(zip(*it, strict=True)))

torch.manual_seed(0)
backbone = toy.make_features()
backbone.out_channels = 16
sizes = {"min_size": 64, "max_size": 96, "box_batch_size_per_image": 8}
anchors = AnchorGenerator(((16, 32),), ((1.0,),))
model = MaskRCNN(backbone, len(dataset.classes), rpn_anchor_generator=anchors, **sizes)
optimizer = torch.optim.Adam(model.parameters(), 0.001)
for epoch in range(3):
    toy.report(epoch, [toy.learn(optimizer, sum(model(*batch).values())) for batch in loader])
