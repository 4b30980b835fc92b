"""Readers of timm's crops, resizes, erasing and conversions."""

import math
from collections.abc import Callable
from typing import Any

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import (
    decline,
    read_integer,
    read_integers,
    read_number,
    read_positive_range,
    read_range,
)
from ffcv_bridge.adapters.torchvision.geometry import resize
from ffcv_bridge.adapters.torchvision.settings import read_border
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_BOXES = 16


def for_each_interpolation(
    modes: object, describe: Callable[[Any], d.Description]
) -> d.Description:
    """Describe each interpolation in `modes`. If there are several, timm picks one at random."""
    if isinstance(modes, list | tuple):
        return d.Choice.evenly([describe(mode)] for mode in modes)
    return describe(modes)


def _resize(transform: Any, given: InputSpec, height: Value, width: Value) -> d.Description:
    return for_each_interpolation(
        transform.interpolation, lambda mode: resize(height, width, mode, given)
    )


def _read_size(transform: Any) -> list[int]:
    return read_integers("size", transform.size, (2,), minimum=1)


def _read_random_resized_crop(transform: Any, given: InputSpec) -> d.Reading:
    scale = read_range("scale", transform.scale, minimum=0)
    window = d.RandomWindow(scale, read_positive_range("ratio", transform.ratio))
    return window, _resize(transform, given, *_read_size(transform))


def _read_resize_keep_ratio(transform: Any, given: InputSpec) -> d.Reading:
    height, width = _read_size(transform)
    longest = read_number("longest", transform.longest)
    ratios = HEIGHT / height, WIDTH / width
    ratio = e.maximum(*ratios) * longest + e.minimum(*ratios) * (1 - longest)
    scale = e.uniform(*read_positive_range("random_scale_range", transform.random_scale_range))
    scale = 1 / e.sqrt(scale) if transform.random_scale_area else scale
    scale = e.where(
        e.chance(read_number("random_scale_prob", transform.random_scale_prob)), scale, 1
    )
    aspects = read_positive_range("random_aspect_range", transform.random_aspect_range)
    is_stretched = e.chance(read_number("random_aspect_prob", transform.random_aspect_prob))
    aspect = e.where(is_stretched, e.sqrt(e.log_uniform(*aspects)), 1)
    size = round(HEIGHT * (scale / aspect) / ratio), round(WIDTH * (scale * aspect) / ratio)
    return (_resize(transform, given, *size),)


def _read_center_crop_or_pad(transform: object, given: InputSpec) -> d.Reading:
    height, width = _read_size(transform)
    return (shapes.crop_or_pad_center(height, width, read_border(transform, given)),)


def _read_random_crop_or_pad(transform: object, given: InputSpec) -> d.Reading:
    def draw_offset(excess: Expression) -> Expression:
        return e.integer(0, abs(excess)) * e.where(excess < 0, -1, 1)

    height, width = _read_size(transform)
    box = d.Box(height, width, draw_offset(HEIGHT - height), draw_offset(WIDTH - width))
    return (d.Crop(box, read_border(transform, given)),)


def _read_trim_border(transform: Any, given: InputSpec) -> d.Reading:
    size = read_integer("border_size", transform.border_size, minimum=0)
    return (d.Crop(d.Box(HEIGHT - 2 * size, WIDTH - 2 * size, size, size)),)


def _read_erasing(transform: Any, given: InputSpec) -> d.Reading:
    is_drawn = bool(transform.per_pixel or transform.rand_color)
    low, high = read_range("the area", (transform.min_area, transform.max_area), minimum=0)
    narrow, wide = map(math.exp, read_range("log_aspect_ratio", transform.log_aspect_ratio))
    min_count = read_integer("min_count", transform.min_count, minimum=1)
    max_count = read_integer("max_count", transform.max_count, minimum=min_count)
    if max_count > _MAX_BOXES:
        raise decline("max_count", max_count)

    def paint(count: int) -> d.Reading:
        box = shapes.draw_erased_box((low / count, high / count), (narrow, wide))
        return (d.Paint(box, "normal" if is_drawn else (0,), bool(transform.per_pixel), count, 10),)

    choice = d.Choice.evenly(map(paint, range(min_count, max_count + 1)))
    return d.sometimes(read_number("probability", transform.probability), choice)


def _read_conversion(transform: object, given: InputSpec) -> d.Reading:
    return (d.UNCHANGED if given.kind == "tensor" else d.LookUpTable(),)


READERS: dict[str, Reader] = {
    "CenterCropOrPad": _read_center_crop_or_pad,
    "MaybePILToTensor": _read_conversion,
    "MaybeToTensor": _read_conversion,
    "RandomCropOrPad": _read_random_crop_or_pad,
    "RandomErasing": _read_erasing,
    "RandomResizedCropAndInterpolation": _read_random_resized_crop,
    "ResizeKeepRatio": _read_resize_keep_ratio,
    "TrimBorder": _read_trim_border,
}
