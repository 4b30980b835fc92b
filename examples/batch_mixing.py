"""timm's training recipe with Mixup and CutMix. Each label becomes one weight per class."""

import torch
import torch.nn.functional as F
import toy
from timm.data import Mixup, create_transform

from ffcv_bridge import Joint, Loader

augment = create_transform(48, is_training=True, scale=(0.7, 1))
mix = Joint(Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=3))
pipelines = {"image": [augment, mix.image], "label": [mix.labels]}
loader = Loader("classes.beton", 32, shuffle=True, seed=0, pipelines=pipelines)

torch.manual_seed(0)
model = toy.make_classifier()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    toy.report(epoch, [toy.learn(optimizer, F.cross_entropy(model(x), y)) for x, y in loader])
