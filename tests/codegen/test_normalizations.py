"""A table that is a normalisation is computed, and any other is looked up. Both are exact."""

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.loading import MEAN, STD, assert_same
from torchvision.transforms import v2

from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.lowering import PixelFormat

# Every value in every channel, in rows whose length is no multiple of a vector's.
IMAGE = np.random.default_rng(0).permuted(np.indices((3, 259))[1], axis=1).T.reshape(7, 37, 3)
IMAGE = np.ascontiguousarray(IMAGE.astype(np.uint8))


def on_planes(transform):
    return lambda image: transform(image.permute(2, 0, 1)).permute(1, 2, 0)


def in_v1(mean, std):
    return on_planes(T.Compose([lambda image: image / 255, T.Normalize(mean, std)]))


def in_v2(mean, std):
    return on_planes(v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)]))


def in_albumentations(mean, std):
    return lambda image: torch.from_numpy(A.Normalize(mean, std)(image=image.numpy())["image"])


def store_exactly(function, layout="tensor"):
    """Check the pixels, and return the name of the kernel that stored them."""
    program = ProgramBuilder.start(PixelFormat(3)).add((d.LookUpTable(function),)).finish(layout)

    actual = program.apply(IMAGE)

    actual = actual if layout == "array" else actual.permute(1, 2, 0).numpy()
    assert_same(actual.view(np.int32), function(torch.from_numpy(IMAGE)).numpy().view(np.int32))
    return program.program.instructions[-1].kernel.function.__name__


@pytest.mark.parametrize("layout", ["array", "tensor", "channels_last"])
@pytest.mark.parametrize("statistics", [(MEAN, STD), ([0.5] * 3, [0.5] * 3), ([0] * 3, [1] * 3)])
@pytest.mark.parametrize("library", [in_v1, in_v2, in_albumentations])
def test_each_librarys_normalisation_is_computed(library, statistics, layout):
    assert store_exactly(library(*statistics), layout) == "store_normalized"


@pytest.mark.parametrize("library", [in_v1, in_v2, in_albumentations])
def test_any_statistics_are_exact_and_nearly_all_are_computed(library):
    statistics = np.random.default_rng(0).uniform(0.1, 0.9, (40, 2, 3)).tolist()

    kernels = [store_exactly(library(mean, std)) for mean, std in statistics]

    assert kernels.count("store_normalized") >= 36


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "function",
    [
        lambda image: (image / 255).square(),
        lambda image: (image / 255).clamp(max=0.999),
        lambda image: (image / 255).where(image != 77, (image / 255).nextafter(torch.tensor(1.0))),
        lambda image: (image / 255).where(image != 0, -0.0),
        lambda image: 255 / image,
        lambda image: image * 0 + 0.25,
    ],
    ids=["curve", "clipped", "one-ulp-off", "negative-zero", "infinite", "constant"],
)
def test_any_other_table_is_looked_up(function):
    assert store_exactly(function) == "store_through_table"
