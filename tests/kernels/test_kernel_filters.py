"""What the catalogue cannot show about filters and noise: odd shapes, and real random fields."""

import itertools
import threading

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from support.parity import make_check
from support.releases import COMPILED_MOTION_BLUR

from ffcv_bridge.adapters.calling.fixed_quantile import fixing_quantile
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.lowering import PixelFormat

pytestmark = pytest.mark.slow

SHAPES = [(1, 1, 3), (1, 9, 1), (11, 1, 2), (2, 3, 4), (5, 43, 3), (19, 32, 1), (12, 13, 5)]
GREY = np.full((200, 301, 3), 128, np.uint8)


def make_image(shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def run(description, image, key=1):
    pixels = PixelFormat(image.shape[2], torch.from_numpy(image).dtype)
    return ProgramBuilder.start(pixels).add((description,)).finish().apply(image, key)


def run_compiled(transform, image, key=1):
    return (
        make_check(transform, "array", image.shape[2])
        .executable.apply(image, key)
        .movedim(0, 2)
        .numpy()
    )


def correlate(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


@pytest.mark.parametrize("side", [3, 5, 7, 21])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_means_and_medians_are_exact_on_any_shape(shape, side):
    image, square = make_image(shape), (side, side, 1)

    mean = ndimage.uniform_filter(image.astype(float), square, mode="mirror")
    assert np.array_equal(run(d.MeanBlur(side), image), np.rint(mean))
    median = ndimage.median_filter(image, square, mode="nearest")
    assert np.array_equal(run(d.Median(side), image), median)


@pytest.mark.parametrize("side", [3, 5])
def test_the_median_networks_are_right_for_every_input(side):
    """A network that is right for zeros and ones is right for all values. Columns get sorted."""
    heights = np.array(list(itertools.product(range(side + 1), repeat=side)))
    columns = np.arange(side)[:, None] < heights.ravel()
    image = np.random.default_rng(0).permuted(columns, axis=0).astype(np.uint8)[..., None]

    medians = run(d.Median(side), image)[side // 2, side // 2 :: side, 0]

    assert np.array_equal(medians, heights.sum(axis=1) > side * side // 2)


@pytest.mark.parametrize(
    "transform",
    [
        A.Emboss(p=1),
        pytest.param(A.MotionBlur((9, 9), p=1), marks=COMPILED_MOTION_BLUR),
        A.UnsharpMask((7, 7), (1, 2), p=1),
        A.GaussNoise(per_channel=False, p=1),
        A.GaussNoise(noise_scale_factor=0.4, p=1),
        A.MultiplicativeNoise(per_channel=True, p=1),
    ],
    ids=lambda transform: type(transform).__name__,
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_channel_of_any_shape_is_treated_as_the_library_treats_rgb(transform, shape):
    image = make_image(shape)

    actual = make_check(transform, "array", shape[2]).run_kernels(image, 0.7)

    for channel in range(shape[2]):
        expected = make_check(transform, "array").run_library(image[..., [channel] * 3], 0.7)
        assert (
            actual[..., channel].int() - expected.reshape(*shape[:2], 3)[..., 0]
        ).abs().max() <= 1


@pytest.mark.parametrize("size", [shape[:2] for shape in SHAPES], ids=str)
def test_images_too_small_for_their_holes_are_accepted(size):
    image = np.full((*size, 3), 9, np.uint8)
    grids = A.GridDropout(p=1), A.GridDropout(1, False, None, (7, 50), (3, 99), p=1)

    for transform in (*grids, A.Erasing((0.3, 1), p=1)):
        assert set(run_compiled(transform, image).ravel()) <= {0, 9}
    assert np.array_equal(run_compiled(A.ISONoise(p=1), image), image)  # Flat grey gets no noise.


@pytest.mark.parametrize("per", ["value", "pixel"])
@pytest.mark.parametrize(("name", "law"), [("normal", stats.norm), ("uniform", stats.uniform)])
def test_noise_has_its_distribution_and_no_pattern(name, law, per):
    noise = d.Noise(name, 0, 1, per, clips=False)
    field, other = (run(noise, np.zeros(GREY.shape, np.float32), key) for key in (1, 2))

    assert stats.kstest(field[..., 0].ravel(), law.cdf).pvalue > 1e-4
    pairs = [(field, other), (field[1:], field[:-1])]
    pairs += [(field[:, step:], field[:, :-step]) for step in (1, 2, 3, 4)]
    assert max(abs(correlate(*pair)) for pair in pairs) < 0.02
    assert abs(correlate(field[..., 0], field[..., 1]) - (per == "pixel")) < 0.02


@pytest.mark.parametrize("per", ["value", "pixel"])
def test_given_the_same_field_noise_gives_the_librarys_pixels(per):
    image, black = make_image((37, 53, 3)), np.zeros((37, 53, 3), np.float32)

    field = run(d.Noise("normal", 5, 40, per, clips=False), black)
    added = run(d.Noise("normal", 5, 40, per), image)
    assert np.array_equal(added, A.GaussNoise().apply(image, field))

    field = run(d.Noise("uniform", 0.5, 1, per, clips=False), black)
    multiplied = run(d.Noise("uniform", 0.5, 1, per, multiplies=True), image)
    assert np.array_equal(multiplied, A.MultiplicativeNoise().apply(image, field))


@pytest.mark.parametrize("per", ["value", "pixel"])
def test_coarse_noise_is_enlarged_as_by_opencv(per):
    coarse = run(d.Noise("normal", 0, 1, per, clips=False), np.zeros((11, 15, 3), np.float32))

    field = run(d.Noise("normal", 0, 1, per, 0.3, clips=False), np.zeros((37, 53, 3), np.float32))

    assert np.allclose(field, cv2.resize(coarse, (53, 37)), atol=1e-4)


@pytest.mark.parametrize(
    "transform",
    [
        A.GaussNoise(std_range=(0.1, 0.1), per_channel=False, p=1),
        A.GaussNoise(std_range=(0.1, 0.1), noise_scale_factor=0.5, p=1),
        A.MultiplicativeNoise((0.5, 1.5), per_channel=False, elementwise=True, p=1),
        A.MultiplicativeNoise((0.5, 1.5), per_channel=True, elementwise=True, p=1),
        A.ISONoise((1, 1), (0.6, 0.6), p=1),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_noise_is_shared_between_channels_and_neighbours_as_in_the_library(transform):
    def summarize(result):
        change = result.astype(float) - image
        channels, neighbours = (change[..., 0], change[..., 1]), (change[:, 1:], change[:, :-1])
        return change.mean() / 25, change.std() / 25, correlate(*channels), correlate(*neighbours)

    image = GREY.copy()
    image[:100] = 20, 60, 90
    transform.set_random_seed(0)

    expected = summarize(transform(image=image)["image"])

    assert summarize(run_compiled(transform, image)) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("cls", [A.Erasing, A.GridDropout])
def test_an_image_with_a_random_fill_and_its_mask_get_the_same_holes(cls):
    transform, image = cls(fill="random", fill_mask=0, p=1), GREY[:47, :61]
    for_masks = make_check(transform, "array", 1, is_mask=True).executable

    for key in range(5):
        is_filled = (run_compiled(transform, image, key) != image).any(axis=2)
        assert is_filled.any()
        assert np.array_equal(is_filled, for_masks.apply(image[..., :1], key)[0] == 0)


@pytest.mark.parametrize(
    ("transform", "setting"),
    [
        (A.MedianBlur((3, 23)), "blur_limit"),
        (A.Blur((3, 301)), "blur_limit"),
        (A.Sharpen(method="gaussian"), "method"),
        (A.ISONoise((0, 1), (0, 30)), "intensity"),
        (A.Erasing(fill="inpaint_ns"), "fill"),
        (A.GridDropout(fill="inpaint_telea"), "fill"),
    ],
)
def test_unsupported_settings_are_declined_by_name(transform, setting):
    with pytest.raises(d.Declined, match=f"no kernel for {setting}="):
        make_check(transform, "array")


def test_opencvs_rng_is_fixed_on_one_thread_only_and_keeps_its_state():
    def draw():
        return cv2.randn(np.zeros(4), 0, 1).ravel().tolist()

    cv2.setRNGSeed(5)
    real, expected, elsewhere = cv2.randn, draw(), []
    cv2.setRNGSeed(5)

    with fixing_quantile(0.5, []):
        thread = threading.Thread(target=lambda: elsewhere.extend(draw()))
        thread.start()
        thread.join()
        cv2.setRNGSeed(6)
        assert draw() == pytest.approx([0] * 4, abs=1e-4)

    assert len(set(elsewhere)) == 4
    assert (cv2.randn, draw()) == (real, expected)
