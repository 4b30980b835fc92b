"""Trains on a multi-crop class as self-supervised repositories write it, with no change to it."""

import random

import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy
from PIL import ImageFilter

from ffcv_bridge import Loader


class RandomBlur:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        if random.random() < self.p:
            return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 1)))
        return image


class MultiCrop:
    def __init__(self, small_count):
        colour = [T.RandomHorizontalFlip(), T.ColorJitter(0.2, 0.2), RandomBlur(0.5), T.ToTensor()]
        self.large = T.Compose([T.RandomResizedCrop(48, (0.6, 1)), *colour])
        self.small = T.Compose([T.RandomResizedCrop(24, (0.3, 0.6)), *colour])
        self.small_count = small_count

    def __call__(self, image):
        crops = [self.large(image), self.large(image)]
        return crops + [self.small(image) for _ in range(self.small_count)]


pipelines = {"image": [MultiCrop(6)], "label": None}
loader = Loader("classes.beton", 32, shuffle=True, seed=0, pipelines=pipelines)
print(loader.explain())  # The transforms inside MultiCrop run "compiled".

torch.manual_seed(0)
model = toy.make_classifier(outputs=16)
optimizer = torch.optim.Adam(model.parameters(), 0.003)
for epoch in range(3):
    losses = []
    for (batches,) in loader:
        anchor, *others = (F.normalize(model(batch)) for batch in batches)
        matches = torch.arange(len(anchor))
        loss = sum(F.cross_entropy(other @ anchor.T / 0.2, matches) for other in others)
        losses.append(toy.learn(optimizer, loss / len(others)))
    toy.report(epoch, losses)
