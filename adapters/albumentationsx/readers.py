"""Readers of the transforms that behave unlike their namesakes in albumentations 2.0.8."""

import sys
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.albumentations import colours, distortions, filters, geometry, resizes
from ffcv_bridge.adapters.settings import POSITIVE, Setting, Settings
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_CELLS = 32  # A grid distortion has a branch for each smaller number of cells.
_MAX_POINTS = 256


def read_affine(settings: Settings, given: InputSpec) -> d.Reading:
    if settings.fill.value is None:  # The default for masks.
        settings = settings.override(fill=Setting("fill", 0))
    return geometry.read_affine(settings, given, keeps_to_range=True)


def read_crop(settings: Settings, given: InputSpec) -> d.Reading:
    """A box that extends beyond the image is an error, and is not clipped."""
    top, left, bottom, right = geometry.read_corners(settings)
    return (d.Crop(d.Box(bottom - top, right - left, top, left)),)


def read_random_resized_crop(settings: Settings, given: InputSpec) -> d.Reading:
    method = settings.sampling_method.require("standard", "uniform_scale")
    window = d.FittingWindow(*shapes.read_window(settings), method == "uniform_scale")
    return window, *resizes.read_resize(settings, given)


def read_rotate_90(settings: Settings, given: InputSpec) -> d.Reading:
    if settings.group_element:
        return shapes.ROTATIONS[settings.group_element.value]
    elements = settings.group_elements.value or shapes.ROTATIONS
    return (d.Choice.evenly(shapes.ROTATIONS[element] for element in elements),)


def read_downscale(settings: Settings, given: InputSpec) -> d.Reading:
    """Two ordinary resizes. albumentations rounds the smaller size, and samples by the scale."""
    scale, height, width = map(e.variable, range(3))
    pair = settings.interpolation_pair
    there = resizes.resize_with(pair["downscale"], e.trunc(height * scale), e.trunc(width * scale))
    back = resizes.resize_with(pair["upscale"], height, width)
    draw = settings.scale_range.draw(POSITIVE)
    return (d.Let((draw, HEIGHT, WIDTH), there + back, keeps_size=True),)


def read_distortion(settings: Settings, given: InputSpec) -> d.Reading:
    """A single number fills every channel. In albumentations' distortions it fills the first."""
    if not settings.fill.is_sequence:
        settings = settings.override(fill=Setting("fill", (settings.fill.value,) * given.channels))
    return distortions.READERS[settings.class_name](settings, given)


def read_grid(settings: Settings, given: InputSpec) -> d.Reading:
    """There are never more cells than the image's shorter side has pixels."""
    (grid,) = read_distortion(settings, given)
    assert isinstance(grid, d.GridDistortion)
    reading: d.Reading = (replace(grid, cells=1),)
    for cells in range(2, settings.num_steps.integer(high=_MAX_CELLS) + 1):
        is_too_small = e.minimum(HEIGHT, WIDTH) < cells
        reading = (d.When(is_too_small, reading, (replace(grid, cells=cells),)),)
    return reading


def read_elastic(settings: Settings, given: InputSpec) -> d.Reading:
    rows, columns = settings.control_grid_shape.integers(2, low=4, high=_MAX_POINTS)
    reach = settings.displacement_range.draw(low=0) * (e.minimum(HEIGHT, WIDTH) - 1)
    return (d.SplineDistortion(geometry.read_sampling(settings, given), reach, rows, columns),)


def read_color_jitter(settings: Settings, given: InputSpec) -> d.Reading:
    merged = d.BrightnessThenContrast(settings.brightness.draw(), settings.contrast.draw())
    return _shuffle(colours.list_jitter_steps(settings), merged)


def _shuffle(
    steps: Mapping[str, d.Reading], merged: d.BrightnessThenContrast, last: str = ""
) -> d.Reading:
    """Apply `steps` in a random order, with `merged` for a brightness that contrast follows.

    Each pick is a choice of its own, as what it applies depends on the `last` one.
    """
    waiting = (d.Scale(merged.brightness),) if last == "brightness" else ()
    options = []
    for name, step in steps.items():
        is_merged = (last, name) == ("brightness", "contrast")
        now = (merged,) if is_merged else waiting + (() if name == "brightness" else step)
        rest = {other: reading for other, reading in steps.items() if other != name}
        options.append(now + _shuffle(rest, merged, name))
    if len(options) > 1:
        return (d.Choice.evenly(options),)
    return options[0] if options else waiting


def read_brightness_contrast(settings: Settings, given: InputSpec) -> d.Reading:
    reading = colours.read_brightness_contrast(settings, given)  # This checks the other settings.
    if settings.brightness_by_max:
        return reading
    contrast = d.Enhance("contrast", 1 + settings.contrast_range.draw(), "opencv")
    return contrast, d.Scale(1 + settings.brightness_range.draw())


def read_equalize(settings: Settings, given: InputSpec) -> d.Reading:
    """The mode "pil" is exactly Pillow's."""
    reading = colours.read_equalize(settings, given)  # This checks the other settings.
    return (d.Equalize(),) if settings.mode.value == "pil" else reading


def read_gaussian_blur(settings: Settings, given: InputSpec) -> d.Reading:
    """A size of 0 selects Pillow's blur."""
    smallest, largest = settings.blur_range.integer_range(low=0)
    if smallest:
        return filters.read_gaussian_blur(settings, given)
    if largest:
        raise settings.blur_range.decline()
    return (d.BoxBlur(settings.sigma_range.draw(low=0)),)


def read_unsharp_mask(settings: Settings, given: InputSpec) -> d.Reading:
    """It gives OpenCV one threshold, which some releases take for the first channel's alone."""
    (soft,) = filters.read_unsharp_mask(settings, given)
    opencv = sys.modules["cv2"]
    channels = given.channels
    if channels in (3, 4) and opencv.compare(np.ones((8, 8, 3), "u1"), 1, opencv.CMP_GT).any():
        channels = 1
    side, sigma, amount, threshold = soft.parameters
    return (d.HardUnsharpMask(side, sigma, amount, threshold, channels),)


def read_to_tensor(settings: Settings, given: InputSpec) -> d.Reading:
    if given.is_mask:  # If it is transposed, even a 2-D mask gets a channel axis.
        settings.transpose_mask.require(False)
    return (d.UNCHANGED,)
