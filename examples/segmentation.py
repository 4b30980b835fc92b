"""Segmentation: albumentations transforms images of varying size together with their PNG masks."""

import albumentations as A
import torch
import torch.nn.functional as F
import toy
from albumentations.pytorch import ToTensorV2
from torch import nn

from ffcv_bridge import Decode, Joint, Loader

geometry = [A.SmallestMaxSize(64), A.RandomCrop(48, 48), A.HorizontalFlip()]
aug = Joint(A.Compose([*geometry, A.RandomBrightnessContrast(), A.Normalize(), ToTensorV2()]))
pipelines = {"image": [aug.image], "mask": [Decode(), aug.mask]}
loader = Loader("masks.beton", 32, shuffle=True, seed=0, pipelines=pipelines)
print(loader.explain())

torch.manual_seed(0)
model = nn.Sequential(toy.make_features(), nn.Conv2d(16, 4, 1), nn.Upsample(scale_factor=4))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    losses = [toy.learn(optimizer, F.cross_entropy(model(x), y.long())) for x, y in loader]
    toy.report(epoch, losses)
