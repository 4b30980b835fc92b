"""A weighted sampler that balances the classes, and progressive resizing between epochs."""

import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy
from torch.utils.data import WeightedRandomSampler

from ffcv_bridge import Decode, Loader

scan = Loader("classes.beton", 256, pipelines={"image": None, "label": [Decode()]})
labels = torch.cat([batch for (batch,) in scan])
sampler = WeightedRandomSampler(1 / labels.bincount()[labels], num_samples=len(labels))

crop = T.RandomResizedCrop(24, (0.7, 1))
pipelines = {"image": [crop, T.ToTensor()], "label": [Decode()]}
loader = Loader("classes.beton", 32, seed=0, pipelines=pipelines, sampler=sampler)

torch.manual_seed(0)
model = toy.make_classifier()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch, side in enumerate([24, 32, 48]):
    crop.size = (side, side)
    toy.report(epoch, [toy.learn(optimizer, F.cross_entropy(model(x), y)) for x, y in loader])
