"""Readers of timm's crops, resizes, erasing and conversions."""

import math
from collections.abc import Callable

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.settings import POSITIVE, Reader, Setting, Settings
from ffcv_bridge.adapters.torchvision.geometry import resize
from ffcv_bridge.adapters.torchvision.settings import read_border
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_BOXES = 16


def for_each_interpolation(
    modes: object, describe: Callable[[object], d.Description]
) -> d.Description:
    """Describe each interpolation in `modes`. If there are several, timm picks one at random."""
    if isinstance(modes, list | tuple):
        return d.Choice.evenly([describe(mode)] for mode in modes)
    return describe(modes)


def _resize(settings: Settings, given: InputSpec, height: Value, width: Value) -> d.Description:
    modes = settings.interpolation.value
    return for_each_interpolation(modes, lambda mode: resize(height, width, mode, given))


def _read_random_resized_crop(settings: Settings, given: InputSpec) -> d.Reading:
    window = d.RandomWindow(*shapes.read_window(settings))
    return window, _resize(settings, given, *settings.size.integers(2, low=1))


def _read_resize_keep_ratio(settings: Settings, given: InputSpec) -> d.Reading:
    height, width = settings.size.integers(2, low=1)
    longest = settings.longest.number()
    ratios = HEIGHT / height, WIDTH / width
    ratio = e.maximum(*ratios) * longest + e.minimum(*ratios) * (1 - longest)
    scale = settings.random_scale_range.draw(POSITIVE)
    scale = 1 / e.sqrt(scale) if settings.random_scale_area else scale
    scale = e.where(e.chance(settings.random_scale_prob.number()), scale, 1)
    aspects = settings.random_aspect_range.range(POSITIVE)
    is_stretched = e.chance(settings.random_aspect_prob.number())
    aspect = e.where(is_stretched, e.sqrt(e.log_uniform(*aspects)), 1)
    size = round(HEIGHT * (scale / aspect) / ratio), round(WIDTH * (scale * aspect) / ratio)
    return (_resize(settings, given, *size),)


def _read_center_crop_or_pad(settings: Settings, given: InputSpec) -> d.Reading:
    height, width = settings.size.integers(2, low=1)
    return (shapes.crop_or_pad_center(height, width, read_border(settings, given)),)


def _read_random_crop_or_pad(settings: Settings, given: InputSpec) -> d.Reading:
    def draw_offset(excess: Expression) -> Expression:
        return e.integer(0, abs(excess)) * e.where(excess < 0, -1, 1)

    height, width = settings.size.integers(2, low=1)
    box = d.Box(height, width, draw_offset(HEIGHT - height), draw_offset(WIDTH - width))
    return (d.Crop(box, read_border(settings, given)),)


def _read_trim_border(settings: Settings, given: InputSpec) -> d.Reading:
    size = settings.border_size.integer(low=0)
    return (d.Crop(d.Box(HEIGHT - 2 * size, WIDTH - 2 * size, size, size)),)


def _read_erasing(settings: Settings, given: InputSpec) -> d.Reading:
    is_drawn = bool(settings.per_pixel or settings.rand_color)
    low, high = Setting("the area", (settings.min_area.value, settings.max_area.value)).range(low=0)
    narrow, wide = map(math.exp, settings.log_aspect_ratio.range())
    min_count = settings.min_count.integer(low=1)
    max_count = settings.max_count.integer(min_count, _MAX_BOXES)

    def paint(count: int) -> d.Reading:
        box = shapes.draw_erased_box((low / count, high / count), (narrow, wide))
        return (d.Paint(box, "normal" if is_drawn else (0,), bool(settings.per_pixel), count, 10),)

    choice = d.Choice.evenly(map(paint, range(min_count, max_count + 1)))
    return d.sometimes(settings.probability.number(), choice)


def _read_conversion(settings: Settings, given: InputSpec) -> d.Reading:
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
