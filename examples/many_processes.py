"""DistributedDataParallel. Run it as `torchrun --nproc-per-node 2 examples/many_processes.py`."""

import torch
import torch.nn.functional as F
import torchvision.transforms as T
import toy

from ffcv_bridge import Decode, Loader

torch.distributed.init_process_group("gloo")
pipelines = {
    "image": [T.RandomResizedCrop(48, (0.7, 1)), T.ToTensor()],
    "label": [Decode()],
}
loader = Loader("classes.beton", 16, shuffle=True, distributed=True, pipelines=pipelines)

torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(toy.make_classifier())
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    toy.report(epoch, [toy.learn(optimizer, F.cross_entropy(model(x), y)) for x, y in loader])
del model  # It would keep gloo's threads alive, which can abort Python as it exits.
torch.distributed.destroy_process_group()
