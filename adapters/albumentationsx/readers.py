"""Readers of the transforms that behave unlike their namesakes in albumentations 2.0.8."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ffcv_bridge.adapters.albumentations import filters, geometry, noise, tones, values
from ffcv_bridge.adapters.albumentations.geometry import ROTATIONS
from ffcv_bridge.adapters.base import copy_with
from ffcv_bridge.adapters.settings import (
    decline,
    draw_within,
    read_integers,
    read_positive_range,
    read_range,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.spec import InputSpec


def read_affine(transform: Any, given: InputSpec) -> d.Reading:
    fill = 0.0 if transform.fill is None else transform.fill  # None is the default for masks.
    return geometry.read_affine(copy_with(transform, fill=fill), given, keeps_to_range=True)


def read_crop(transform: object, given: InputSpec) -> d.Reading:
    """A box that extends beyond the image is an error, and is not clipped."""
    top, left, bottom, right = geometry.read_corners(transform)
    return (d.Crop(d.Box(bottom - top, right - left, top, left)),)


def read_random_resized_crop(transform: Any, given: InputSpec) -> d.Reading:
    if transform.sampling_method not in ("standard", "uniform_scale"):
        raise decline("sampling_method", transform.sampling_method)
    window = d.FittingWindow(
        read_range("scale", transform.scale, minimum=0),
        read_positive_range("ratio", transform.ratio),
        has_uniform_area=transform.sampling_method == "uniform_scale",
    )
    return window, *geometry.READERS["Resize"](transform, given)


def read_rotate_90(transform: Any, given: InputSpec) -> d.Reading:
    if transform.group_element is not None:
        return ROTATIONS[transform.group_element]
    return (
        d.Choice.evenly(ROTATIONS[element] for element in transform.group_elements or ROTATIONS),
    )


def read_color_jitter(transform: Any, given: InputSpec) -> d.Reading:
    brightness, contrast, saturation = (
        draw_within(transform, f"{name}_range") for name in ("brightness", "contrast", "saturation")
    )
    hue = d.ShiftHsv(e.floor(180 * draw_within(transform, "hue_range")))
    steps: dict[str, d.Reading] = {
        "brightness": (d.Scale(brightness),),
        "contrast": (d.Enhance("contrast", contrast, "opencv"),),
        "saturation": (d.Enhance("saturation", saturation, "opencv"),),
        "hue": (hue,) if any(transform.hue_range) else (),  # The trip through HSV is lossy.
    }
    return _shuffle(steps, d.BrightnessThenContrast(brightness, contrast))


def _shuffle(steps: Mapping[str, d.Reading], merged: d.Description, last: str = "") -> d.Reading:
    """Apply `steps` in a random order, with `merged` for a brightness that contrast follows.

    Each pick is a choice of its own, as what it applies depends on the `last` one.
    """
    waiting = (d.Scale(merged.parameters[0]),) if last == "brightness" else ()
    options = []
    for name, step in steps.items():
        is_merged = (last, name) == ("brightness", "contrast")
        now = (merged,) if is_merged else waiting + (() if name == "brightness" else step)
        rest = {other: reading for other, reading in steps.items() if other != name}
        options.append(now + _shuffle(rest, merged, name))
    if len(options) > 1:
        return (d.Choice.evenly(options),)
    return options[0] if options else waiting


def read_brightness_contrast(transform: Any, given: InputSpec) -> d.Reading:
    if transform.brightness_by_max:
        return values.READERS["RandomBrightnessContrast"](transform, given)
    if transform.ensure_safe_output:
        raise decline("brightness_by_max=False with ensure_safe_output", True)
    contrast = d.Enhance("contrast", 1 + draw_within(transform, "contrast_range"), "opencv")
    return contrast, d.Scale(1 + draw_within(transform, "brightness_range"))


def read_equalize(transform: Any, given: InputSpec) -> d.Reading:
    """The mode "pil" is exactly Pillow's."""
    reading = tones.READERS["Equalize"](transform, given)  # This checks the other settings.
    return (d.Equalize(),) if transform.mode == "pil" else reading


def read_gaussian_blur(transform: Any, given: InputSpec) -> d.Reading:
    """A size of 0 selects Pillow's blur."""
    smallest, largest = read_integers("blur_range", transform.blur_range, (2,), minimum=0)
    if smallest:
        return values.READERS["GaussianBlur"](transform, given)
    if largest:
        raise decline("blur_range", transform.blur_range)
    return (d.BoxBlur(draw_within(transform, "sigma_range", minimum=0)),)


def read_unsharp_mask(transform: object, given: InputSpec) -> d.Reading:
    """It gives OpenCV one threshold, which some releases take for the first channel's alone."""
    (soft,) = filters.READERS["UnsharpMask"](transform, given)
    opencv = sys.modules["cv2"]
    channels = given.channels
    if channels in (3, 4) and opencv.compare(np.ones((8, 8, 3), "u1"), 1, opencv.CMP_GT).any():
        channels = 1
    side, sigma, amount, threshold = soft.parameters
    return (d.HardUnsharpMask(side, sigma, amount, threshold, channels),)


def read_gauss_noise(transform: object, given: InputSpec) -> d.Reading:
    """The noise always has the image's resolution."""
    return noise.READERS["GaussNoise"](copy_with(transform, noise_scale_factor=1), given)


def read_grid_dropout(transform: Any, given: InputSpec) -> d.Reading:
    """The range of unit sizes includes its end."""
    if sizes := transform.unit_size_range:
        transform = copy_with(transform, unit_size_range=(sizes[0], sizes[1] + 1))
    return noise.READERS["GridDropout"](transform, given)


def read_to_tensor(transform: Any, given: InputSpec) -> d.Reading:
    if given.is_mask and transform.transpose_mask:  # Even a 2-D mask gets a channel axis.
        raise decline("transpose_mask", True)
    return (d.UNCHANGED,)
