"""Loads 16-bit grey PNG files of varying size from a BytesField."""

import albumentations as A
import torch
import torch.nn.functional as F
import toy
from albumentations.pytorch import ToTensorV2

from ffcv_bridge import Decode, Loader

augment = A.Compose([A.Resize(48, 48), A.VerticalFlip(), A.ToFloat(65535), ToTensorV2()])
pipelines = {
    "scan": [Decode(), augment, lambda scan: scan.expand(3, -1, -1)],
    "label": [Decode()],
}
loader = Loader("scans.beton", 32, shuffle=True, seed=0, pipelines=pipelines)

torch.manual_seed(0)
model = toy.make_classifier()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    toy.report(epoch, [toy.learn(optimizer, F.cross_entropy(model(x), y)) for x, y in loader])
