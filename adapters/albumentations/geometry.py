"""Readers of albumentations' geometric transforms. Integer constants are OpenCV's flags."""

from typing import Any

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import (
    decline,
    draw_within,
    read_fill,
    read_integer,
    read_integers,
    read_number,
    read_positive_range,
    read_range,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_NEAREST, _LINEAR, _CUBIC, AREA = range(4)
_RESAMPLINGS = {
    _NEAREST: d.Resampling("nearest", "opencv"),
    _LINEAR: d.Resampling("plain_bilinear", "opencv"),
    _CUBIC: d.Resampling("plain_bicubic", "float"),
}
WARP_FILTERS: dict[int, Any] = {
    _NEAREST: "nearest",
    _LINEAR: "bilinear",
    _CUBIC: "bicubic",
    AREA: "bilinear",
}
BORDERS: dict[int, Any] = dict(enumerate(("constant", "edge", "symmetric", "wrap", "reflect")))
_POSITIONS = ("center", "random", "top_left", "top_right", "bottom_left", "bottom_right")
# The symmetries of a square, by the library's names and in the order that it draws from.
ROTATIONS: dict[str, d.Reading] = {
    "e": (),
    "r90": (d.Warp(WIDTH, HEIGHT, (0, -1, WIDTH, 1, 0, 0)),),
    "r180": (d.Flip(False), d.Flip(True)),
    "r270": (d.Warp(WIDTH, HEIGHT, (0, 1, 0, -1, 0, HEIGHT)),),
}
REFLECTIONS: dict[str, d.Reading] = {
    "v": (d.Flip(True),),
    "hvt": (d.Warp(WIDTH, HEIGHT, (0, -1, WIDTH, -1, 0, HEIGHT)),),
    "h": (d.Flip(False),),
    "t": (d.Warp(WIDTH, HEIGHT, (0, 1, 0, 1, 0, 0)),),
}


def choose_resampling(interpolation: object, grows: bool) -> d.Resampling:
    if interpolation == AREA:
        return d.Resampling("plain_area" if grows else "area", "opencv")
    if interpolation not in _RESAMPLINGS:
        raise decline("interpolation", interpolation)
    return _RESAMPLINGS[interpolation]


def resize(transform: Any, height: Value, width: Value, shrinks: Value | None = None) -> d.Reading:
    def resample(interpolation: object, grows: bool = False) -> d.Reading:
        return (d.Resize(height, width, choose_resampling(interpolation, grows)),)

    area = (d.When((height > HEIGHT) + (width > WIDTH), resample(AREA, True), resample(AREA)),)
    if transform.interpolation == AREA:
        return area
    usual = resample(transform.interpolation)
    if getattr(transform, "area_for_downscale", None) is None:
        return usual
    return (
        d.When((height < HEIGHT) + (width < WIDTH) if shrinks is None else shrinks, area, usual),
    )


def _read_size(transform: Any) -> list[int]:
    size = transform.size if hasattr(transform, "size") else (transform.height, transform.width)
    return read_integers("size", size, (2,), minimum=1)


def _read_resize(transform: object, given: InputSpec) -> d.Reading:
    return resize(transform, *_read_size(transform))


def _read_max_size(transform: Any, given: InputSpec) -> d.Reading:
    def scale_to(height: object, width: object) -> d.Reading:
        sides = (height, HEIGHT), (width, WIDTH)
        scales = [read_integer("max_size", size, 1) / side for size, side in sides if size]
        choose = e.minimum if type(transform).__name__ == "LongestMaxSize" else e.maximum
        scale = choose(scales[0], scales[-1])
        size = e.maximum(round(HEIGHT * scale), 1), e.maximum(round(WIDTH * scale), 1)
        return resize(transform, *size, shrinks=scale < 1)

    if transform.max_size is None:
        return scale_to(*transform.max_size_hw)
    sizes = read_integers("max_size", transform.max_size, None, minimum=1)
    return (d.Choice.evenly(scale_to(size, size) for size in sizes),)


def _read_random_resized_crop(transform: Any, given: InputSpec) -> d.Reading:
    scale = read_range("scale", transform.scale, minimum=0)
    window = d.RandomWindow(scale, read_positive_range("ratio", transform.ratio))
    return window, *_read_resize(transform, given)


def _read_random_sized_crop(transform: Any, given: InputSpec) -> d.Reading:
    height = e.integer(*read_integers("min_max_height", transform.min_max_height, (2,), minimum=1))
    width = e.trunc(height * read_number("w2h_ratio", transform.w2h_ratio, minimum=0))
    box = shapes.place_anywhere(e.minimum(height, HEIGHT), e.minimum(width, WIDTH))
    return d.Crop(box), *_read_resize(transform, given)


def choose_border(border_mode: object, fill: object, given: InputSpec) -> d.Border:
    if border_mode not in BORDERS:
        raise decline("border_mode", border_mode)
    if isinstance(fill, int) and fill:  # An int would fill only one channel.
        raise decline("fill", fill)
    return d.Border(BORDERS[border_mode], read_fill(fill, given))


def read_border(transform: Any, given: InputSpec) -> d.Border:
    return choose_border(transform.border_mode, transform.fill, given)


def _pad_to(height: Expression, width: Expression, position: object, border: d.Border) -> d.Crop:
    if position not in _POSITIONS:
        raise decline("position", position)

    def draw_offset(missing: Expression, first: str) -> Value:
        offsets = {"center": missing // 2, "random": e.integer(0, missing)}
        return -offsets.get(position, 0 if first in position else missing)

    top, left = draw_offset(height - HEIGHT, "top"), draw_offset(width - WIDTH, "left")
    return d.Crop(d.Box(height, width, top, left), border)


def _read_pad(transform: Any, given: InputSpec) -> d.Reading:
    left, top, right, bottom = (read_integers("padding", transform.padding, (1, 2, 4), 0) * 4)[:4]
    return (shapes.pad(top, bottom, left, right, read_border(transform, given)),)


def _read_pad_if_needed(transform: Any, given: InputSpec) -> d.Reading:
    def extend(side: Expression, min_size: object, divisor: object) -> Expression:
        if min_size is not None:
            return e.maximum(side, read_integer("the minimum size", min_size, minimum=0))
        step = read_integer("the divisor", divisor, minimum=1)
        return e.ceil(side / step) * step

    height = extend(HEIGHT, transform.min_height, transform.pad_height_divisor)
    width = extend(WIDTH, transform.min_width, transform.pad_width_divisor)
    return (_pad_to(height, width, transform.position, read_border(transform, given)),)


def _read_sized_crop(transform: Any, given: InputSpec) -> d.Reading:
    height, width = _read_size(transform)
    is_random = type(transform).__name__ == "RandomCrop"
    crop = d.Crop((shapes.place_anywhere if is_random else shapes.place_in_middle)(height, width))
    if not transform.pad_if_needed:
        return (crop,)
    size = e.maximum(HEIGHT, height), e.maximum(WIDTH, width)
    return _pad_to(*size, transform.pad_position, read_border(transform, given)), crop


def read_corners(transform: Any) -> list[int]:
    """Return the top, left, bottom and right of a `Crop`."""
    if transform.pad_if_needed:
        raise decline("pad_if_needed", True)
    corners = transform.y_min, transform.x_min, transform.y_max, transform.x_max
    return read_integers("the corners", corners, (4,), minimum=0)


def _read_crop(transform: object, given: InputSpec) -> d.Reading:
    top, left, bottom, right = read_corners(transform)
    size = e.minimum(HEIGHT, bottom) - top, e.minimum(WIDTH, right) - left
    return (d.Crop(d.Box(*size, top, left)),)


def _read_rotate_90(transform: object, given: InputSpec) -> d.Reading:
    return (d.Choice.evenly(ROTATIONS.values()),)


def _read_symmetry(transform: object, given: InputSpec) -> d.Reading:
    return (d.Choice.evenly((ROTATIONS | REFLECTIONS).values()),)


def read_warp_style(transform: Any, given: InputSpec) -> dict[str, Any]:
    for name in ("fit_output", "crop_border"):
        if getattr(transform, name, False):
            raise decline(name, True)
    if transform.interpolation not in WARP_FILTERS:
        raise decline("interpolation", transform.interpolation)
    filter = WARP_FILTERS[transform.interpolation]
    border = read_border(transform, given)
    return {"filter": filter, "rim": "soft", "border": border, "rounding": "opencv"}


def _read_rotate(transform: object, given: InputSpec) -> d.Reading:
    inverse = shapes.invert_rotation(draw_within(transform, "limit"))
    return (shapes.warp(inverse, **read_warp_style(transform, given)),)


def _draw_scale(transform: Any, axis: str, keeps_to_range: bool) -> Value:
    low, high = read_positive_range("scale", transform.scale[axis])
    if not transform.balanced_scale or (keeps_to_range and not low < 1 < high):
        return e.uniform(low, high)
    ranges = [e.uniform(low, 1)] * (low < 1) + [e.uniform(1, high)] * (high > 1)
    return e.pick(ranges) if ranges else 1


def _draw_shift(transform: Any, axis: str, side: Expression) -> Value:
    if transform.translate_px is not None:
        return e.integer(*map(int, read_range("translate_px", transform.translate_px[axis])))
    if transform.translate_percent is None:
        return 0
    limits = read_range("translate_percent", transform.translate_percent[axis])
    return e.trunc(e.uniform(*limits) * side)


def read_affine(transform: Any, given: InputSpec, keeps_to_range: bool = False) -> d.Reading:
    """Affine applies scale, rotation, shear and translation, in that order.

    Unless it `keeps_to_range`, `balanced_scale` extends a range of scales to include 1.
    """
    scale_x = _draw_scale(transform, "x", keeps_to_range)
    scale_y = scale_x if transform.keep_ratio else _draw_scale(transform, "y", keeps_to_range)
    xx, xy, yx, yy = shapes.invert_rotation(draw_within(transform, "rotate"))
    shear_x, shear_y = (
        e.tan(e.uniform(*read_range("shear", transform.shear[axis]))) for axis in "xy"
    )
    determinant = 1 - shear_x * shear_y
    inverse = (
        (xx + xy * shear_y) / (determinant * scale_x),
        (xx * shear_x + xy) / (determinant * scale_x),
        (yx + yy * shear_y) / (determinant * scale_y),
        (yx * shear_x + yy) / (determinant * scale_y),
    )
    shift = _draw_shift(transform, "x", WIDTH), _draw_shift(transform, "y", HEIGHT)
    return (shapes.warp(inverse, shift=shift, **read_warp_style(transform, given)),)


# These transforms only copy pixels, so their readers are valid for any dtype.
ANY_DTYPE_READERS: dict[str, Reader] = {
    "CenterCrop": _read_sized_crop,
    "Crop": _read_crop,
    "D4": _read_symmetry,
    "HorizontalFlip": lambda transform, given: REFLECTIONS["h"],
    "Pad": _read_pad,
    "PadIfNeeded": _read_pad_if_needed,
    "RandomCrop": _read_sized_crop,
    "RandomRotate90": _read_rotate_90,
    "SquareSymmetry": _read_symmetry,
    "Transpose": lambda transform, given: REFLECTIONS["t"],
    "VerticalFlip": lambda transform, given: REFLECTIONS["v"],
}
READERS: dict[str, Reader] = ANY_DTYPE_READERS | {
    "Affine": read_affine,
    "LongestMaxSize": _read_max_size,
    "RandomResizedCrop": _read_random_resized_crop,
    "RandomSizedCrop": _read_random_sized_crop,
    "Resize": _read_resize,
    "Rotate": _read_rotate,
    "ShiftScaleRotate": read_affine,
    "SmallestMaxSize": _read_max_size,
}
