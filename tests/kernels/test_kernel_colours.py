"""What the catalogue does not reach in the colour kernels: rare colours, odd sizes, refusals."""

import albumentations as A
import cv2
import numpy as np
import pytest
from support.parity import list_images, make_check
from support.releases import COMPILED_HISTOGRAMS
from torchvision.transforms import v2

from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.kernels.jpeg import _jpeg

pytestmark = pytest.mark.slow


def assert_exact(check, image, quantile=0.4):
    actual, expected = check.run_kernels(image, quantile), check.run_library(image, quantile)
    np.testing.assert_array_equal(actual, expected, f"for an image of shape {image.shape}")


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_clahe_is_exact_for_every_colour():
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)
    check = make_check(A.CLAHE((4, 4), p=1), "array")
    image = cv2.cvtColor(colours, cv2.COLOR_RGBA2RGB)

    assert check.run_kernels(image, 0.5).equal(check.run_library(image, 0.5))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("grid", [(1, 1), (8, 8), (2, 7), (40, 3)])
def test_clahe_is_exact_whether_or_not_the_tiles_fit(grid, channels):
    check = make_check(A.CLAHE((1, 40), grid, p=1), "array", channels)

    for size in [(1, 1), (1, 30), (30, 1), (2, 3), (56, 80), (56, 81), (57, 80), (99, 131)]:
        assert_exact(check, make_noise(*size, channels) // 2)


@COMPILED_HISTOGRAMS
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (A.Equalize, {}),
        (A.Equalize, {"mode": "pil"}),
        (A.AutoContrast, {}),
        (A.AutoContrast, {"cutoff": 20}),
        (A.AutoContrast, {"cutoff": 100, "method": "pil"}),
        (A.AutoContrast, {"cutoff": 0.01, "method": "pil"}),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_histogram_curves_are_exact_on_images_with_few_values(cls, settings, channels):
    check = make_check(cls(**settings, p=1), "array", channels)

    for values in [(0,), (255,), (0, 255), (254, 255), (0, 1), (7, 9, 255), (0, 90, 91, 254)]:
        for size in [(1, 1), (2, 3), (40, 50)]:
            assert_exact(check, np.uint8(values)[make_noise(*size, channels) % len(values)])


@pytest.mark.parametrize(
    "cls", [A.RandomGamma, A.Equalize, A.RGBShift, A.ChannelShuffle, A.ToSepia, A.ImageCompression]
)
def test_grey_arrays_are_exact(cls):
    check = make_check(cls(p=1), "array", channels=1)

    for image in list_images("array", 1):
        assert_exact(check, image, 0.2)


@pytest.mark.parametrize("bits", [bits for bits in (128, 256, 512) if bits <= _jpeg.VECTOR_BITS])
def test_jpeg_round_trips_are_exact_for_every_quality_and_edge(bits, monkeypatch):
    monkeypatch.setattr(_jpeg, "VECTOR_BITS", bits)
    check = make_check(v2.JPEG((1, 100)), "pil")

    for number in range(300):
        noise = make_noise(1 + number % 37, 1 + number * 7 % 83, 3)
        extremes = (noise > 127) * np.uint8(255)
        image = [noise, extremes, extremes[..., [0, 0, 0]].copy()][number // 100]
        assert_exact(check, image, (number % 100 + 0.5) / 100)
    assert_exact(check, make_noise(301, 203, 3))


def test_a_permutation_does_not_spread_nans():
    image = make_noise(5, 20, 3) / np.float32(9)
    image[::2, ::3, 0], image[1, :, 2] = np.nan, -np.inf

    assert_exact(make_check(v2.RandomChannelPermutation(), "float"), image, 0.6)


@pytest.mark.parametrize(
    ("transform", "channels", "reason"),
    [
        (A.Equalize(by_channels=False, p=1), 3, "by_channels=False"),
        (A.Equalize(mask=np.ones((4, 4), np.uint8), p=1), 3, "mask="),
        (A.ChannelDropout((1, 3), p=1), 3, "channel_drop_range="),
        (A.ChannelDropout(fill=0.5, p=1), 3, "fill=0.5"),
        (A.ImageCompression("webp", p=1), 3, "compression_type='webp'"),
        (A.ChannelShuffle(p=1), 4, "4 channels"),
        (A.CLAHE(tile_grid_size=(300, 300), p=1), 3, "tiles"),
        (A.Posterize([(3, 4)] * 3, p=1), 1, "3 curves for 1 channels"),
    ],
)
def test_other_settings_are_declined(transform, channels, reason):
    with pytest.raises(Declined, match=reason):
        _ = make_check(transform, "array", channels).executable


@COMPILED_HISTOGRAMS
def test_an_ignored_value_is_declined():
    with pytest.raises(Declined, match="ignore=0"):
        make_check(A.AutoContrast(ignore=0, p=1), "array")
