"""Copies uint8 images to the GPU, then augments and normalises them. Falls back to the CPU."""

import kornia.augmentation as K
import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy
from ffcv.fields.decoders import IntDecoder
from ffcv.transforms import NormalizeImage, Squeeze, ToDevice, ToTensor, ToTorchImage

from ffcv_bridge import Loader, wrap

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pipelines = {
    "image": [
        T.RandomResizedCrop(48, (0.7, 1)),
        ToTensor(),
        ToDevice(device),
        ToTorchImage(),
        wrap(K.RandomAffine(15), per_sample=False),  # kornia still draws per-sample parameters.
        NormalizeImage(np.full(3, 110.0), np.full(3, 60.0), np.float32),
    ],
    "label": [IntDecoder(), ToTensor(), Squeeze(), ToDevice(device)],
}
loader = Loader("classes.beton", 32, shuffle=True, seed=0, pipelines=pipelines)

torch.manual_seed(0)
model = toy.make_classifier().to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    toy.report(epoch, [toy.learn(optimizer, F.cross_entropy(model(x), y)) for x, y in loader])
