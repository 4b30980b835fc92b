"""Accelerate. Run it as `torchrun --nproc-per-node 2 examples/with_accelerate.py`."""

import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy
from accelerate import Accelerator

from ffcv_bridge import Decode, Loader

EPOCHS = 3

accelerator = Accelerator(cpu=True)


def make_loader(crop, **options):
    """Accelerate handles shards and devices only for a DataLoader, so this loader does both."""
    pipelines = {"image": [crop, T.ToTensor()], "label": [Decode()]}
    options |= {"distributed": accelerator.num_processes > 1, "device": accelerator.device}
    return Loader("classes.beton", 16, pipelines=pipelines, **options)


loader = make_loader(T.RandomResizedCrop(48, (0.7, 1)), shuffle=True)
validation = make_loader(T.Resize((48, 48)), indices=range(63))

torch.manual_seed(0)
model = toy.make_classifier()
optimizer = torch.optim.Adam(model.parameters(), 0.02)
# len(loader) counts one rank's batches, and a prepared scheduler steps once for every rank's.
steps = EPOCHS * len(loader) * accelerator.num_processes
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
accelerator.register_for_checkpointing(loader)  # load_state then resumes it, even in mid-epoch.

for epoch in range(EPOCHS):
    losses = []
    for images, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := F.cross_entropy(model(images), labels))
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    toy.report(epoch, losses)

    hits = []
    for images, labels in validation:
        with torch.no_grad():
            hits += accelerator.gather_for_metrics(model(images).argmax(1) == labels).tolist()
    accelerator.print(f"{sum(hits)} of {len(hits)} right, rate {scheduler.get_last_lr()[0]:.4f}")
# The model would keep gloo's threads alive, which can abort Python as it exits.
model, optimizer, scheduler = accelerator.free_memory(model, optimizer, scheduler)
accelerator.end_training()
