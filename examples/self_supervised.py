"""Multi-crop contrastive learning: two large and six small views of each image, from one decode."""

import torch
import torch.nn.functional as F
import toy
from torchvision.transforms import v2

from ffcv_bridge import Loader, Views


def make_view(size, scale):
    crop = [v2.RandomResizedCrop(size, scale), v2.RandomHorizontalFlip()]
    return [*crop, v2.ColorJitter(0.2, 0.2), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


views = Views(*[make_view(48, (0.6, 1))] * 2, *[make_view(24, (0.3, 0.6))] * 6)
pipelines = {"image": [views], "label": None}
loader = Loader("classes.beton", 32, shuffle=True, seed=0, pipelines=pipelines)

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
