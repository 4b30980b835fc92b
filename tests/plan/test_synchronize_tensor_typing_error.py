"""Regression tests for FFCV's "Cannot determine Numba type of <class 'torch.Tensor'>".

FFCV passes the values of all fields into each compiled stage. Numba then fails if any of them is a
tensor, and the loader hangs. The synchronize pass gives each task only the values that it reads.
"""

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv import transforms as F
from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
from support.loading import assert_same, first_batch
from support.operations import Add

from ffcv_bridge import Loader


@pytest.mark.slow
@pytest.mark.parametrize("modes", ["PJ", "JP", "PJPJ", "JPJPJ", "PPJJP"])
def test_python_and_compiled_operations_alternate(data, modes):
    operations = [Add(1 << i, jit_mode=mode == "J") for i, mode in enumerate(modes)]

    images = first_batch(data.small, [SimpleRGBImageDecoder(), *operations, F.ToTensor()])

    expected = np.stack(data.small.images[:8]) + np.uint8((1 << len(modes)) - 1)
    assert_same(images, torch.from_numpy(expected))


@pytest.mark.slow
@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("python_step", [Add(0, jit_mode=False), T.Lambda(lambda image: image)])
def test_a_label_tensor_does_not_reach_the_compiled_steps_of_the_image(data, python_step, compile):
    pipelines = {
        "image": [
            SimpleRGBImageDecoder(),
            python_step,
            Add(1, jit_mode=True),
            F.RandomHorizontalFlip(1),
        ],
        "label": [IntDecoder(), F.ToTensor(), F.Squeeze()],
    }

    with Loader(data.small.path, 8, 2, pipelines=pipelines, compile=compile) as loader:
        images, labels = next(iter(loader))

    assert_same(images, np.stack(data.small.images[:8])[:, :, ::-1] + np.uint8(1))
    assert_same(labels, torch.arange(8))


def test_an_image_tensor_does_not_reach_the_compiled_steps_of_the_label(data):
    pipelines = {
        "image": [SimpleRGBImageDecoder(), F.ToTensor()],
        "label": [IntDecoder(), Add(1, jit_mode=False), Add(2, jit_mode=True)],
    }

    with Loader(data.small.path, 8, 2, pipelines=pipelines) as loader:
        images, labels = next(iter(loader))

    assert_same(images, torch.from_numpy(np.stack(data.small.images[:8])))
    assert_same(labels, np.arange(3, 11)[:, None])


def test_a_compiled_operation_can_follow_a_tensor_in_its_own_field(data):
    steps = [SimpleRGBImageDecoder(), F.ToTensor(), F.ToTorchImage(), Add(1, jit_mode=True)]

    images = first_batch(data.small, steps)

    expected = torch.from_numpy(np.stack(data.small.images[:8]) + np.uint8(1))
    assert_same(images, expected.permute(0, 3, 1, 2))
