"""Steps after `ToDevice`."""

import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from support.loading import (
    MEAN,
    STD,
    assert_same,
    first_batch,
    list_runs,
    load_only,
    make_loader,
    to_nchw,
)
from torchvision.transforms import v2

from ffcv_bridge import Joint
from ffcv_bridge.tasks.lookup import LookUp

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_steps_after_to_device_are_planned_there(data):
    steps = [F.ToTensor(), F.ToDevice("meta"), F.ToTorchImage(), T.RandomHorizontalFlip()]
    loader = make_loader(data.small, [*steps, T.ConvertImageDtype(torch.half)])

    images, _ = next(iter(loader))

    assert list_runs(loader)[-2:] == ["device", "device"]
    assert (images.device.type, images.dtype, images.shape) == ("meta", torch.half, (8, 3, 32, 32))


def normalize(dtype):
    return F.NormalizeImage(np.array(MEAN) * 255, np.array(STD) * 255, dtype)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_normalize_image_needs_no_cupy_on_a_device(data, device, dtype):
    steps = [F.ToTensor(), F.ToTorchImage(), normalize(dtype)]

    images = first_batch(data.small, [F.ToDevice(device), *steps])

    expected = first_batch(data.small, steps)
    assert (images.device.type, images.stride()) == (device, expected.stride())
    torch.testing.assert_close(images, expected.to(device), rtol=0, atol=0)


def test_the_look_up_for_devices_gives_ffcvs_values(data):
    operation = normalize(np.float32)

    images = LookUp(torch.from_numpy(operation.lookup_table), 1).run(
        None, to_nchw(data.small.images[:8])
    )

    assert_same(images, first_batch(data.small, [operation, F.ToTensor(), F.ToTorchImage()]))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_a_mixer_works_on_a_device(data, device):
    mix = Joint(v2.MixUp(num_classes=100))
    pipelines = {"image": [T.ToTensor(), F.ToDevice(device), mix.image], "label": [mix.labels]}

    images, labels = next(iter(load_only(data.small.path, pipelines)))

    assert (images.device.type, labels.device.type, labels.shape) == (device, device, (12, 100))


@needs_gpu
def test_batches_are_whole_and_stay_so_while_the_consumers_stream_is_busy(data):
    loader, copies = make_loader(data.paged, [F.ToDevice("cuda"), F.Convert(torch.float32)], 4), []

    for images, _ in loader:
        torch.cuda._sleep(50_000_000)
        copies.append(images.byte())

    assert_same(torch.cat(copies).cpu().numpy(), np.stack(data.paged.images))


@needs_gpu
def test_memory_on_a_gpu_is_steady(data):
    steps = [T.ToTensor(), F.ToDevice("cuda"), K.ColorJitter(0.2), T.RandomHorizontalFlip()]
    loader, reserved = make_loader(data.small, steps), []

    for _ in range(40):
        assert sum(len(images) for images, _ in loader) == 100
        reserved.append(torch.cuda.memory_reserved())

    assert reserved[-1] <= reserved[9] + (4 << 20)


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
