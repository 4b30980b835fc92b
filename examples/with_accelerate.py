"""Accelerate. Run it as `torchrun --nproc-per-node 2 examples/with_accelerate.py`."""

import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy
from accelerate import Accelerator
from ffcv.fields.decoders import IntDecoder
from ffcv.loader import OrderOption
from ffcv.transforms import Squeeze, ToDevice, ToTensor

from ffcv_bridge import Loader

accelerator = Accelerator(cpu=True)
pipelines = {
    "image": [T.RandomResizedCrop(48, (0.7, 1)), T.ToTensor(), ToDevice(accelerator.device)],
    "label": [IntDecoder(), ToTensor(), Squeeze(), ToDevice(accelerator.device)],
}
# Accelerate handles sharding and devices only for a DataLoader, so this loader does both itself.
options = {"order": OrderOption.RANDOM, "distributed": accelerator.num_processes > 1}
loader = Loader("classes.beton", 16, pipelines=pipelines, **options)

torch.manual_seed(0)
model = toy.make_classifier()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(3):
    losses = []
    for images, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := F.cross_entropy(model(images), labels))
        optimizer.step()
        losses.append(loss.item())
    toy.report(epoch, losses)
accelerator.end_training()
