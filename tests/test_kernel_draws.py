"""Compiled steps draw from their library's distributions."""

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
from ffcv.fields.rgb_image import get_random_crop
from scipy import stats
from support.loading import apply_to_pil, list_runs, make_loader
from torchvision.transforms import v2

DRAWS = 2000


def draw(data, step):
    loader = make_loader(data.coordinates, [step], 500, indices=[0] * DRAWS)
    assert "python" not in list_runs(loader)
    return np.concatenate([images for images, _ in loader])


def measure(images):
    """Where the corners and the middle come from, and how much of the source shows."""
    images = np.stack(images).astype(int)
    first, last = images[:, 0, 0], images[:, -1, -1]
    middle = images[:, images.shape[1] // 2, images.shape[2] // 2]
    shown = (images[..., 2] == 255).sum(axis=(1, 2))
    area = (last - first)[:, :2].prod(axis=1)
    return np.column_stack([first, last, middle, last - first, shown, area]).T


def assert_alike(ours, theirs):
    for our_values, their_values in zip(ours, theirs, strict=True):
        assert stats.ks_2samp(our_values, their_values, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("library", [T, v2])
@pytest.mark.parametrize(
    "build",
    [
        lambda t: t.RandomResizedCrop(48),
        lambda t: t.RandomResizedCrop(48, scale=(0.7, 1), ratio=(0.4, 1.1)),  # Often falls back.
        lambda t: t.RandomCrop((58, 87)),
        lambda t: t.RandomCrop((60, 90), padding=(1, 2, 3, 4)),
        lambda t: t.RandomCrop((66, 80), padding=(0, 1), pad_if_needed=True),
        lambda t: t.Compose([t.RandomHorizontalFlip(0.3), t.RandomVerticalFlip(0.6)]),
    ],
)
def test_draws_follow_the_library(data, library, build):
    torch.manual_seed(0)
    theirs = apply_to_pil(build(library), data.coordinates.images * DRAWS)

    assert_alike(measure(draw(data, build(library))), measure(theirs))


def test_ffcv_crop_decoder_draws_as_in_ffcv(data):
    np.random.seed(0)
    theirs = [get_random_crop(60, 90, (0.08, 1), (0.75, 4 / 3)) for _ in range(DRAWS)]

    images = draw(data, RandomResizedCropRGBImageDecoder((90, 90))).astype(int)

    corner = images[:, 0, 0, :2]
    assert_alike(np.hstack([corner, images[:, -1, -1, :2] + 1 - corner]).T, np.array(theirs).T)
