"""A ResNet-18 that trains on a loader's batches, for `benchmarks.throughput --train`."""

import torch
import torchvision


class Trainer:
    """Trains in bfloat16 and channels-last memory order, as is usual on recent GPUs."""

    def __init__(self):
        torch.backends.cudnn.benchmark = True
        model = torchvision.models.resnet18()
        self._model = model.to("cuda", memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)

    def follow(self, loader):
        """Yield each batch after a training step on it. Returns when the GPU has finished."""
        for batch in loader:
            images, labels = (each.to("cuda", non_blocking=True) for each in batch)
            with torch.autocast("cuda", torch.bfloat16):
                logits = self._model(images.contiguous(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(logits, labels)
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            yield batch
        torch.cuda.synchronize()


def make_resident_batches(samples, batch_size):
    """Return an epoch of batches that are already on the GPU, which no loader can beat."""
    images = torch.randn(batch_size, 3, 224, 224, device="cuda")
    labels = torch.randint(1000, (batch_size,), device="cuda")
    return [(images, labels)] * (samples // batch_size)


def move_normalizing_to_gpu(steps):
    """Rewrite a pipeline of FFCV's operations to copy uint8 images, as FFCV recommends."""
    from ffcv.transforms import ToDevice

    *on_host, normalize, to_tensor, to_image = steps
    return [*on_host, to_tensor, ToDevice(torch.device("cuda:0")), to_image, normalize]
