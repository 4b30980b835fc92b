"""Compares every compiled transform with its library, using fixed-quantile RNGs for equal draws."""

import albumentations as A
import cv2
import numpy as np
import pytest
import torchvision.transforms as T
from support.catalogue import CATALOGUE, TIES
from support.parity import make_check, measure
from support.releases import MISSING_CLASSES

from ffcv_bridge.adapters.parity.transforms import check_parity
from ffcv_bridge.adapters.registry import ADAPTERS
from ffcv_bridge.compiler.ir.descriptions import Declined

pytestmark = pytest.mark.slow

# Excludes the cases that have a colour among their settings, or that need a colour image.
FOR_GREY = [
    case
    for case in CATALOGUE
    if case.library in ("v1", "v2")
    and case.form != "float"
    and ",120," not in case.name
    and "value=" not in case.name
    and case.library == ("v1" if case.form == "pil" else "v2")
]

FOR_MASKS = [
    case
    for case in CATALOGUE
    if (case.library, case.form) in (("v2", "uint8"), ("albumentations", "array"))
    and case.group.startswith(("Crops", "Resizes", "Rotation", "Perspective", "Erasing"))
]


def for_each(cases):
    parameters = [pytest.param(case, id=case.name, marks=case.marks) for case in cases]
    return pytest.mark.parametrize("case", parameters)


def is_compiled(case, channels=3, is_mask=False):
    """Run the parity check. It may decline only the known differences of older releases."""
    try:
        check = make_check(case.make(), case.form, channels, is_mask)
        check_parity(check.described, (130, 100), {})
    except Declined:
        if case.may_fall_back:
            return False
        raise
    return True


def assert_close(case, channels):
    for differences in measure(case, channels):
        is_close = differences <= case.levels  # False for NaN.
        assert np.mean(~is_close) <= case.strays, differences.max()


@for_each(CATALOGUE)
def test_kernels_match_the_library(case):
    if is_compiled(case):
        assert_close(case, channels=3)


@for_each(FOR_GREY)
def test_kernels_match_the_library_on_grey_images(case):
    if is_compiled(case, channels=1):
        assert_close(case, channels=1)


@for_each(FOR_MASKS)
def test_kernels_match_the_library_on_masks(case):
    is_warp = case.group.startswith(("Rotation", "Perspective"))
    is_warped_by_opencv = is_warp and case.library == "albumentations"
    # This setting makes the library blend a mask's values, as it does an image's.
    tolerance = int(case.build.keywords.get("area_for_downscale") == "image_mask")

    if not is_compiled(case, channels=1, is_mask=True):
        return
    for differences in measure(case, channels=1, is_mask=True):
        assert np.mean(~(differences <= tolerance)) <= TIES * is_warped_by_opencv


def test_area_upscaling_matches_opencv_at_integer_positions():
    row = np.random.default_rng(0).integers(0, 256, (1, 80, 3), np.uint8)
    check = make_check(A.Resize(2, 104, cv2.INTER_AREA), "array")

    for width in range(2, 80):
        actual = check.run_kernels(row[:, :width].copy(), 0.5)
        assert (actual.int() - check.run_library(row[:, :width], 0.5)).abs().max() <= 1, width


def test_the_catalogue_is_complete():
    listed = {case.build.func.__name__ for case in CATALOGUE}
    tables = {  # See test_kernel_pixels.py.
        *("ConvertImageDtype", "Identity", "MaybePILToTensor", "MaybeToTensor", "NoOp"),
        *("Normalize", "PILToTensor", "ToDtype", "ToFloat", "ToImage", "ToPILImage"),
        *("ToPureTensor", "ToTensor", "ToTensorV2"),
    }

    assert {
        name for adapter in ADAPTERS for name in adapter.readers
    } - tables <= listed | MISSING_CLASSES


def test_pillows_hue_is_within_one_for_every_colour():
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[:, :, :3].copy()
    check = make_check(T.ColorJitter(hue=0.5), "pil")

    actual = check.run_kernels(colours, 0.3)

    expected = check.run_library(colours, 0.3)
    is_off = actual != expected
    assert is_off.sum() < 50
    assert ((actual[is_off].int() - expected[is_off]).abs() == 1).all()
