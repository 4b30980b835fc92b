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
    finish_script,
    first_batch,
    list_runs,
    load_only,
    make_loader,
    start_script,
    to_nchw,
)
from torchvision.transforms import v2

from ffcv_bridge import Joint
from ffcv_bridge.loading.runtime.tasks.lookup import LookUp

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
def test_batches_are_complete_and_stay_valid_while_the_consumers_stream_is_busy(data):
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


@needs_gpu
@pytest.mark.parametrize("compile", [True, False])
def test_batches_go_to_the_gpu_without_a_copy_on_the_host(data, compile, monkeypatch):
    loader = make_loader(data.paged, [T.ToTensor(), F.ToDevice("cuda")], 4, compile=compile)
    batches = iter(loader)
    monkeypatch.setattr(torch.Tensor, "pin_memory", None)

    images = torch.cat([images for images, _ in batches])

    assert_same(images.cpu(), to_nchw(data.paged.images) / 255)


@needs_gpu
def test_a_step_on_the_callers_thread_does_not_wait_for_the_training_stream(data):
    steps = [T.ToTensor(), F.ToDevice("cuda"), T.RandomHorizontalFlip()]
    batches = iter(make_loader(data.small, steps))
    next(batches)

    torch.cuda._sleep(10_000_000_000)
    next(batches)

    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


ON_THE_SECOND_GPU = """
    import sys, torch, torchvision.transforms as T
    from ffcv.transforms import ToDevice
    from ffcv_bridge import Loader

    torch.cuda.set_device(1)
    list(Loader(sys.argv[1], 4, pipelines={"image": [T.ToTensor(), ToDevice("cuda")]}))
    print(torch._C._cuda_hasPrimaryContext(0))
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_rank_opens_no_context_on_another_gpu(data, tmp_path):
    assert finish_script(start_script(tmp_path, ON_THE_SECOND_GPU, data.paged.path)) == "False\n"
