"""Segmentation from a folder of images and one of masks, with a function of both.

ffcv-bridge write files/images pairs.beton --masks files/masks
"""

import random

import torch
import torch.nn.functional as F
import torchvision.transforms as T
import torchvision.transforms.functional as TF
import toy
from torch import nn
from torch.utils.data import DataLoader

from ffcv_bridge import Dataset


def augment(image, mask):
    box = T.RandomCrop.get_params(image, (48, 48))
    image, mask = TF.crop(image, *box), TF.crop(mask, *box)
    if random.random() < 0.5:
        image, mask = TF.hflip(image), TF.hflip(mask)
    return TF.to_tensor(image), TF.pil_to_tensor(mask)[0].long()


loader = DataLoader(Dataset("pairs.beton", transforms=augment), 32, shuffle=True)

torch.manual_seed(0)
model = nn.Sequential(toy.make_features(), nn.Conv2d(16, 4, 1), nn.Upsample(scale_factor=4))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    toy.report(epoch, [toy.learn(optimizer, F.cross_entropy(model(x), y)) for x, y in loader])
