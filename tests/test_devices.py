"""Steps after `ToDevice`."""

import kornia.augmentation as K
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from support.loading import MEAN, STD, list_runs, make_loader, to_nchw

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_steps_after_to_device_are_planned_there(data):
    steps = [F.ToTensor(), F.ToDevice("meta"), F.ToTorchImage(), T.RandomHorizontalFlip()]
    loader = make_loader(data.small, [*steps, T.ConvertImageDtype(torch.half)])

    images, _ = next(iter(loader))

    assert list_runs(loader)[-2:] == ["device", "device"]
    assert (images.device.type, images.dtype, images.shape) == ("meta", torch.half, (8, 3, 32, 32))


@needs_gpu
@pytest.mark.parametrize("flip", [T.RandomHorizontalFlip(), K.RandomHorizontalFlip()])
def test_steps_on_a_gpu_draw_for_each_sample(data, flip):
    steps = [T.ToTensor(), F.ToDevice("cuda"), flip, T.Normalize(MEAN, STD)]
    state = torch.cuda.get_rng_state()

    ((images, _),) = make_loader(data.copies, steps, 64)

    original = steps[-1](to_nchw(data.copies.images)[0].cuda() / 255)
    flipped = sum(image.allclose(original.flip(-1), atol=1e-5) for image in images)
    assert 20 <= flipped <= 44
    assert sum(image.allclose(original, atol=1e-5) for image in images) == 64 - flipped
    assert state.equal(torch.cuda.get_rng_state())
