"""`wrap` makes real FFCV operations, which work in the stock loader too."""

import pickle

import albumentations as A
import ffcv
import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from ffcv import transforms as F
from ffcv.pipeline.operation import Operation
from ffcv.pipeline.state import State
from PIL import ImageOps
from support.loading import apply_to_pil, assert_same, first_batch, list_runs, make_loader, to_nchw
from timm.data import create_transform
from torchvision.transforms import v2

from ffcv_bridge import PipelineError, TransformError, wrap

CPU = torch.device("cpu")
DECODED = State(True, CPU, (32, 32, 3), np.dtype("uint8"))
TORCH_IMAGE = State(False, CPU, (3, 32, 32), torch.uint8)


@pytest.mark.parametrize(
    ("transform", "state", "shape", "dtype"),
    [
        (T.ColorJitter(0.4), DECODED, (32, 32, 3), np.uint8),
        (v2.Resize((10, 20)), DECODED, (10, 20, 3), np.uint8),
        (T.Grayscale(), DECODED, (32, 32, 1), np.uint8),
        (T.ToTensor(), DECODED, (3, 32, 32), torch.float32),
        (create_transform(24, is_training=True), DECODED, (3, 24, 24), torch.float32),
        (A.Normalize(), DECODED, (32, 32, 3), np.float32),
        (A.Compose([A.Resize(8, 9), ToTensorV2()]), DECODED, (3, 8, 9), torch.uint8),
        (K.CenterCrop(7), DECODED, (7, 7, 3), np.uint8),
        (lambda array: array.mean(axis=(0, 1)), DECODED, (3,), np.float64),
        (T.Resize(9), TORCH_IMAGE, (3, 9, 9), torch.uint8),
        (A.Resize(8, 9), TORCH_IMAGE, (3, 8, 9), torch.uint8),
        (torch.nn.Flatten(), TORCH_IMAGE, (3072,), torch.uint8),
    ],
)
def test_state_and_memory_are_declared(transform, state, shape, dtype):
    operation = wrap(transform)

    after, query = operation.declare_state_and_memory(state)

    assert isinstance(operation, Operation)
    assert after == State(False, CPU, shape, dtype)
    assert (query.shape, query.dtype) == (shape, dtype)


def test_wrapped_transforms_work_in_the_stock_loader(data):
    to_image = [F.ToTensor(), F.ToTorchImage()]
    steps = {
        "image": [wrap(A.VerticalFlip(p=1)), wrap(ImageOps.mirror), wrap(v2.Resize(16)), *to_image],
        "kornia": [wrap(K.RandomVerticalFlip(p=1)), *to_image],
        "between": [F.ToTensor(), wrap(T.RandomVerticalFlip(1)), F.ToTorchImage()],
        "after": [*to_image, wrap(T.RandomGrayscale(0.5)), F.ToDevice(CPU)],
        "timm": [wrap(create_transform(24))],
    }
    pipelines = {
        name: ffcv.pipeline.PipelineSpec("image", None, listed) for name, listed in steps.items()
    }
    loader = ffcv.Loader(data.copies.path, 40, 1, pipelines=pipelines, drop_last=False)
    original = data.copies.images[0]

    for _ in range(2):
        for image, label, kornia, between, after, timm in loader:
            count = len(label)
            turned = apply_to_pil(v2.Resize(16), [original[::-1, ::-1]])
            assert_same(image, to_nchw(turned * count))
            assert_same(kornia, to_nchw([original[::-1]] * count))
            assert_same(between, kornia)
            assert 0 < sum(batch[0].equal(batch[1]) for batch in after) < count
            assert_same(
                timm.numpy(), np.stack(apply_to_pil(create_transform(24), [original] * count))
            )


def test_per_sample_overrides_detection(data):
    class Count(torch.nn.Module):
        def forward(self, value):
            return value * 0 + value.ndim

    to_image = [F.ToTensor(), F.ToTorchImage()]

    assert (first_batch(data.small, [*to_image, Count()]) == 4).all()
    assert (first_batch(data.small, [*to_image, wrap(Count(), per_sample=True)]) == 3).all()
    reversed_batch = first_batch(data.small, [wrap(lambda batch: batch[::-1], per_sample=False)])
    assert_same(reversed_batch, np.stack(data.small.images[7::-1]))


def test_a_library_transform_can_take_the_whole_batch(data):
    flip = wrap(T.RandomHorizontalFlip(), per_sample=False)

    batches = [images for images, _ in make_loader(data.copies, [flip], 4)]

    assert all(batch.shape == (4, 32, 32, 3) and (batch == batch[0]).all() for batch in batches)
    assert len({batch.tobytes() for batch in batches}) == 2


def test_compile_false_holds_for_that_transform_only(data):
    steps = [wrap(T.Compose([T.Resize(9), T.CenterCrop(5)]), compile=False), T.ToTensor()]

    assert list_runs(make_loader(data.small, steps)) == ["compiled", "python", "python", "compiled"]


def test_a_full_declaration_skips_the_probe_and_is_enforced(data):
    halve = wrap(lambda array: array[::2], input="numpy", shape=(9, 32, 3), dtype=np.uint8)
    loader = make_loader(data.small, [halve])

    with pytest.raises(TransformError, match=r"told shape=\(9, 32, 3\).*returned \(16, 32, 3\)"):
        next(iter(loader))


def test_a_full_declaration_sets_the_output_format(data):
    convert = wrap(T.ToTensor(), input="pil", shape=(3, 32, 32), dtype=np.float32)

    assert_same(first_batch(data.small, [convert]), (to_nchw(data.small.images[:8]) / 255).numpy())


def test_a_wrong_declaration_is_refused(data):
    with pytest.raises(PipelineError, match="told dtype=float32, but it returned uint8"):
        make_loader(data.small, [wrap(ImageOps.mirror, dtype=torch.float32)])


def test_operations_pass_through_and_wrappers_pickle():
    cutout, wrapped = F.Cutout(2), wrap(T.Resize(9), compile=False)
    wrapped.declare_state_and_memory(DECODED)

    assert wrap(cutout) is cutout
    assert pickle.loads(pickle.dumps(wrapped)).options == wrapped.options


@pytest.mark.parametrize(
    ("transform", "keywords", "message"),
    [
        (3, {}, "cannot be called"),
        (T.ToTensor, {}, "Pass an instance"),
        (T.ToTensor(), {"input": "cv2"}, "input='pil', 'numpy' or 'tensor'"),
        (T.ToTensor(), {"input": "pil", "per_sample": False}, "whole batch"),
        (T.ToTensor(), {"shape": 3}, "a tuple for shape"),
        (F.Cutout(2), {"input": "pil"}, "FFCV operation already"),
    ],
)
def test_bad_arguments_are_refused(transform, keywords, message):
    with pytest.raises(PipelineError, match=message):
        wrap(transform, **keywords)
