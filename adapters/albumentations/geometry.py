"""Readers of albumentations' crops, padding, flips and affine warps."""

from typing import Any

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.settings import POSITIVE, Reader, Setting, Settings
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

# Each is keyed by OpenCV's flag. Its warps take INTER_AREA for INTER_LINEAR.
_WARP_FILTERS: dict[int, Any] = dict(enumerate(("nearest", "bilinear", "bicubic", "bilinear")))
_BORDERS: dict[int, Any] = dict(enumerate(("constant", "edge", "symmetric", "wrap", "reflect")))
_POSITIONS = ("center", "random", "top_left", "top_right", "bottom_left", "bottom_right")


def choose_border(mode: Setting, fill: Setting, given: InputSpec) -> d.Border:
    if isinstance(fill.value, int) and fill:  # An int would fill only one channel.
        raise fill.decline()
    return d.Border(_BORDERS[mode.require(*_BORDERS)], fill.colour(given))


def read_border(settings: Settings, given: InputSpec) -> d.Border:
    return choose_border(settings.border_mode, settings.fill, given)


def choose_sampling(interpolation: Setting, border: d.Border) -> d.Sampling:
    filter = _WARP_FILTERS[interpolation.require(*_WARP_FILTERS)]
    return d.Sampling(filter, "soft", border, "opencv")


def read_sampling(settings: Settings, given: InputSpec) -> d.Sampling:
    return choose_sampling(settings.interpolation, read_border(settings, given))


def read_size(settings: Settings) -> list[int]:
    size = settings.get("size") or Setting("size", (settings.height.value, settings.width.value))
    return size.integers(2, low=1)


def _pad_to(height: Expression, width: Expression, where: Setting, border: d.Border) -> d.Crop:
    position = where.require(*_POSITIONS)

    def draw_offset(missing: Expression, first: str) -> Value:
        offsets = {"center": missing // 2, "random": e.integer(0, missing)}
        return -offsets.get(position, 0 if first in position else missing)

    top, left = draw_offset(height - HEIGHT, "top"), draw_offset(width - WIDTH, "left")
    return d.Crop(d.Box(height, width, top, left), border)


def _read_pad(settings: Settings, given: InputSpec) -> d.Reading:
    left, top, right, bottom = settings.padding.sides()
    return (shapes.pad(top, bottom, left, right, read_border(settings, given)),)


def _read_pad_if_needed(settings: Settings, given: InputSpec) -> d.Reading:
    def extend(side: Expression, min_size: Setting, divisor: Setting) -> Expression:
        if min_size.value is not None:
            return e.maximum(side, min_size.integer(low=0))
        step = divisor.integer(low=1)
        return e.ceil(side / step) * step

    height = extend(HEIGHT, settings.min_height, settings.pad_height_divisor)
    width = extend(WIDTH, settings.min_width, settings.pad_width_divisor)
    return (_pad_to(height, width, settings.position, read_border(settings, given)),)


def _read_sized_crop(settings: Settings, given: InputSpec) -> d.Reading:
    height, width = read_size(settings)
    place = shapes.place_anywhere if settings.class_name == "RandomCrop" else shapes.place_in_middle
    crop = d.Crop(place(height, width))
    if not settings.pad_if_needed:
        return (crop,)
    size = e.maximum(HEIGHT, height), e.maximum(WIDTH, width)
    return _pad_to(*size, settings.pad_position, read_border(settings, given)), crop


def read_corners(settings: Settings) -> list[int]:
    """Return the top, left, bottom and right of a `Crop`."""
    settings.pad_if_needed.require(False)
    corners = settings.y_min, settings.x_min, settings.y_max, settings.x_max
    return [corner.integer(low=0) for corner in corners]


def _read_crop(settings: Settings, given: InputSpec) -> d.Reading:
    top, left, bottom, right = read_corners(settings)
    size = e.minimum(HEIGHT, bottom) - top, e.minimum(WIDTH, right) - left
    return (d.Crop(d.Box(*size, top, left)),)


def _read_symmetry(settings: Settings, given: InputSpec) -> d.Reading:
    return (d.Choice.evenly(shapes.SYMMETRIES.values()),)


def _read_rotate(settings: Settings, given: InputSpec) -> d.Reading:
    settings.crop_border.require(False)
    inverse = shapes.invert_rotation(settings.limit.draw())
    return (shapes.warp(read_sampling(settings, given), inverse),)


def _draw_scale(settings: Settings, axis: str, keeps_to_range: bool) -> Value:
    low, high = settings.scale[axis].range(POSITIVE)
    if not settings.balanced_scale or (keeps_to_range and not low < 1 < high):
        return e.uniform(low, high)
    ranges = [e.uniform(low, 1)] * (low < 1) + [e.uniform(1, high)] * (high > 1)
    return e.pick(ranges) if ranges else 1


def _draw_shift(settings: Settings, axis: str, side: Expression) -> Value:
    if settings.translate_px.value is not None:
        return e.integer(*map(int, settings.translate_px[axis].range()))
    if settings.translate_percent.value is not None:
        return e.trunc(settings.translate_percent[axis].draw() * side)
    return 0


def read_affine(settings: Settings, given: InputSpec, keeps_to_range: bool = False) -> d.Reading:
    """Affine applies scale, rotation, shear and translation, in that order.

    Unless it `keeps_to_range`, `balanced_scale` extends a range of scales to include 1.
    """
    settings.fit_output.require(False)
    scale_x = _draw_scale(settings, "x", keeps_to_range)
    scale_y = scale_x if settings.keep_ratio else _draw_scale(settings, "y", keeps_to_range)
    xx, xy, yx, yy = shapes.invert_rotation(settings.rotate.draw())
    shear_x, shear_y = (e.tan(settings.shear[axis].draw()) for axis in "xy")
    determinant = 1 - shear_x * shear_y
    inverse = (
        (xx + xy * shear_y) / (determinant * scale_x),
        (xx * shear_x + xy) / (determinant * scale_x),
        (yx + yy * shear_y) / (determinant * scale_y),
        (yx * shear_x + yy) / (determinant * scale_y),
    )
    shift = _draw_shift(settings, "x", WIDTH), _draw_shift(settings, "y", HEIGHT)
    return (shapes.warp(read_sampling(settings, given), inverse, shift=shift),)


# These transforms only copy pixels, so their readers are valid for any dtype.
ANY_DTYPE_READERS: dict[str, Reader] = {
    "CenterCrop": _read_sized_crop,
    "Crop": _read_crop,
    "D4": _read_symmetry,
    "HorizontalFlip": lambda settings, given: shapes.SYMMETRIES["h"],
    "Pad": _read_pad,
    "PadIfNeeded": _read_pad_if_needed,
    "RandomCrop": _read_sized_crop,
    "RandomRotate90": lambda settings, given: (d.Choice.evenly(shapes.ROTATIONS.values()),),
    "SquareSymmetry": _read_symmetry,
    "Transpose": lambda settings, given: shapes.SYMMETRIES["t"],
    "VerticalFlip": lambda settings, given: shapes.SYMMETRIES["v"],
}
READERS: dict[str, Reader] = ANY_DTYPE_READERS | {
    "Affine": read_affine,
    "Rotate": _read_rotate,
    "ShiftScaleRotate": read_affine,
}
