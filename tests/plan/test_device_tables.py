"""A last look-up table is applied after `ToDevice`, with the same result."""

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from ffcv import transforms as F
from support.loading import MEAN, STD, first_batch, make_loader
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import v2

from ffcv_bridge import Views, wrap
from ffcv_bridge.loading.plan import device_tables
from ffcv_bridge.loading.runtime import pinning
from ffcv_bridge.loading.runtime.tasks import lookup
from ffcv_bridge.utils.trees import list_leaves

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

FINISH = T.ToTensor(), T.Normalize(MEAN, STD)
CROP = T.RandomCrop((9, 14))


def normalize(dtype):
    return F.NormalizeImage(np.array(MEAN) * 255, np.array(STD) * 255, dtype)


MOVED = {
    "torchvision": lambda to: [CROP, T.RandomHorizontalFlip(), *FINISH, to],
    "grey": lambda to: [CROP, T.Grayscale(), T.ToTensor(), to],
    "one pixel": lambda to: [T.RandomCrop(1), *FINISH, to],
    "bfloat16": lambda to: [CROP, v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True), to],
    "cast": lambda to: [CROP, *FINISH, F.Convert(torch.float16), to],
    "albumentations": lambda to: [
        A.Compose([A.RandomCrop(9, 14), A.Normalize(), ToTensorV2()]),
        to,
    ],
    "array": lambda to: [A.Compose([A.RandomCrop(9, 14), A.Normalize()]), to],
    "channels last": lambda to: [normalize(np.float16), F.ToTensor(), F.ToTorchImage(), to],
    "planar": lambda to: [normalize(np.float32), F.ToTensor(), F.ToTorchImage(False), to],
    "ffcv's order": lambda to: [normalize(np.float16), F.ToTensor(), to, F.ToTorchImage()],
    "views": lambda to: [Views([CROP, *FINISH], [T.RandomCrop(5), T.ToTensor()]), to],
    "after python": lambda to: [A.RandomGridShuffle(p=1), A.Normalize(), ToTensorV2(), to],
}
KEPT = {
    "erased": lambda to: [*FINISH, T.RandomErasing(1), to],
    "blurred": lambda to: [*FINISH, T.GaussianBlur(3), to],
    "no wider": lambda to: [T.ToTensor(), T.ConvertImageDtype(torch.uint8), to],
    "another step": lambda to: [v2.ToImage(), v2.ToDtype(torch.half), F.Squeeze(1), to],
}


@pytest.fixture
def sent(monkeypatch):
    """Treats `ToDevice("cpu:0")` as an upload. Holds the dtypes of the images that are uploaded."""
    dtypes, send = set(), pinning.Uploads.send

    def note_dtype(uploads, tensor, device, buffers):
        if tensor.is_cpu and tensor.ndim == 4 and device.type != "cpu":
            dtypes.add(tensor.dtype)
        return send(uploads, tensor, device, buffers)

    def leaves_host(step, original=device_tables._leaves_host):
        return original(step) or getattr(step.entry.transform, "device", None) == "cpu:0"

    monkeypatch.setattr(pinning.Uploads, "send", note_dtype)
    monkeypatch.setattr(device_tables, "_leaves_host", leaves_host)
    return dtypes


def load(dataset, steps):
    """Return the tensors of the first batch, and what `explain()` prints."""
    with make_loader(dataset, steps, seed=1) as loader:
        return list_leaves(next(iter(loader))[0]), str(loader.explain())


@pytest.mark.parametrize("device", ["cpu:0", "meta", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", [*MOVED, *KEPT])
def test_a_device_gets_what_the_host_would(data, sent, name, device):
    build = (MOVED | KEPT)[name]

    actual, explained = load(data.small, build(F.ToDevice(device)))
    expected, explained_on_host = load(data.small, build(F.ToDevice("cpu")))

    assert ("as uint8, where a look-up table" in explained) == (name in MOVED)
    assert "look-up table" not in explained_on_host
    assert name in KEPT or sent == (set() if device == "cpu:0" else {torch.uint8})
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(one, other.to(device), rtol=0, atol=0)
        for order in (torch.contiguous_format, torch.channels_last):
            assert one.is_contiguous(memory_format=order) == other.is_contiguous(
                memory_format=order
            )


def test_batches_with_fallback_samples_are_right(data, sent):
    def make_some_floats(image):
        return image.float() / 255 if image.sum() in marked else image

    marked = [data.small.images[number].sum() for number in (9, 12, *range(16, 24))]
    own = wrap(make_some_floats, input="tensor", compile=False)
    steps = [own, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]

    with make_loader(data.small, [*steps, F.ToDevice("cpu:0")]) as loader:
        actual = torch.cat([images for images, _ in loader])

    assert "look-up table" in str(loader.explain())
    assert actual.equal(torch.cat([images for images, _ in make_loader(data.small, steps)]))


def test_a_table_stays_if_the_host_needs_its_values_too(data):
    views = Views([F.ToDevice("meta")], [F.Convert(torch.float64)])

    uploaded, on_host = first_batch(data.small, [*FINISH, views])

    assert uploaded.dtype == torch.float32
    assert on_host.equal(first_batch(data.small, FINISH).double())


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_indices_are_made_for_a_few_images_at_a_time(monkeypatch, order):
    class NoteSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, keywords=None):
            result = function(*arguments, **keywords or {})
            if getattr(result, "dtype", None) in (torch.int32, torch.int64):
                sizes.append(result.numel())
            return result

    sizes = []
    table = torch.rand(256, 3)
    images = torch.randint(256, (7, 3, 5, 4), dtype=torch.uint8).contiguous(memory_format=order)
    monkeypatch.setattr(lookup, "_MAX_INDICES", 130)

    with NoteSizes():
        result = lookup.look_up(table, images, 1)

    assert result.equal(table[images.long(), torch.arange(3)[:, None, None]])
    assert result.stride() == images.stride()
    assert max(sizes) == 120


@needs_gpu
def test_the_look_up_needs_little_more_gpu_memory_than_its_result():
    images = torch.zeros((256, 3, 224, 224), dtype=torch.uint8, device="cuda")
    table = torch.rand(256, 3, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    result = lookup.look_up(table, images, 1)

    assert torch.cuda.max_memory_allocated() - before < result.nbytes + (40 << 20)
