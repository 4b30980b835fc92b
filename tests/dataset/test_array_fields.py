"""Foreign transforms on `NDArrayField` data, which may or may not be images."""

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from PIL import ImageOps
from support.datasets import ARRAYS
from support.loading import assert_same
from torchvision import tv_tensors
from torchvision.transforms import v2

from ffcv_bridge import Loader, wrap


def load(data, field, steps):
    ((batch,),) = Loader(data.arrays, 8, pipelines=dict.fromkeys(ARRAYS) | {field: steps})
    return batch


@pytest.mark.slow
@pytest.mark.parametrize("field", ARRAYS)
@pytest.mark.parametrize(
    "function",
    [
        lambda array: array[:2],
        lambda array: array.cumsum(0),
        lambda array: array[..., None],
        lambda array: array == 1,
    ],
)
def test_a_function_gets_the_stored_axes(data, field, function):
    arrays = ARRAYS[field]
    tensors = torch.from_numpy(ARRAYS[field])

    assert_same(load(data, field, [function]), np.stack([*map(function, arrays)]))
    assert_same(load(data, field, [F.ToTensor(), function]), torch.stack([*map(function, tensors)]))


@pytest.mark.parametrize("field", ["chw", "bands"])
@pytest.mark.parametrize("transform", [T.RandomHorizontalFlip(1), v2.CenterCrop(4)])
def test_torchvision_takes_a_tensor_as_chw(data, field, transform):
    expected = transform(torch.from_numpy(ARRAYS[field]))

    assert_same(load(data, field, [F.ToTensor(), transform]), expected)


@pytest.mark.parametrize(
    ("field", "axis"), [("hwc", 2), ("mask", 2), ("chw", 3), ("bands", 2), ("spectra", 3)]
)
@pytest.mark.parametrize("mirror", [T.RandomHorizontalFlip(1), A.HorizontalFlip(p=1)])
def test_a_library_finds_the_width_of_an_array(data, field, axis, mirror):
    assert_same(load(data, field, [mirror]), np.flip(ARRAYS[field], axis))


@pytest.mark.parametrize(
    "mirror", [ImageOps.mirror, wrap(lambda array: array.flip(2), input="tensor")]
)
def test_an_array_that_is_clearly_an_image_is_converted(data, mirror):
    assert_same(load(data, "hwc", [mirror]), ARRAYS["hwc"][:, :, ::-1])


@pytest.mark.parametrize("mark", [tv_tensors.Mask, lambda array: tv_tensors.Mask(array[None] * 80)])
def test_a_mask_gains_no_new_class(data, mark):
    resize = v2.Resize((16, 20))

    masks = load(data, "mask", [lambda array: mark(array), resize])

    assert_same(masks, torch.stack([resize(mark(mask)) for mask in ARRAYS["mask"]]))
