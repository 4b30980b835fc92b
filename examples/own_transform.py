"""Compiles a class of your own whole, by registering the library transform that it equals."""

import random

import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy
from PIL import ImageOps

from ffcv_bridge import Decode, Loader, register


class RandomPosterize:
    def __init__(self, bits, p):
        self.bits, self.p = bits, p

    def __call__(self, image):
        return ImageOps.posterize(image, self.bits) if random.random() < self.p else image


@register(RandomPosterize)
def as_torchvision(transform):
    return T.RandomPosterize(transform.bits, transform.p)


steps = [T.RandomResizedCrop(48, (0.7, 1)), RandomPosterize(4, p=0.3), T.ToTensor()]
pipelines = {"image": steps, "label": [Decode()]}
loader = Loader("classes.beton", 32, shuffle=True, seed=0, pipelines=pipelines)
print(loader.explain())  # RandomPosterize runs "compiled".

torch.manual_seed(0)
model = toy.make_classifier()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    toy.report(epoch, [toy.learn(optimizer, F.cross_entropy(model(x), y)) for x, y in loader])
