"""Kernels that draw and apply crops, resizes and flips by editing the view. None reads a pixel.

`round` is half-to-even here, as it is in the Python code of the libraries.
"""

import math
from typing import Any

from ffcv_bridge.kernels.draws import draw_uniform, draw_up_to
from ffcv_bridge.kernels.frame import Status
from ffcv_bridge.kernels.jit import helper, kernel
from ffcv_bridge.kernels.view import cut_axis, reset_axis


@helper
def _cut_in_middle(frame: Any, height: int, width: int) -> int:
    cut_axis(frame.y, (frame.y.size - height) // 2, height)
    cut_axis(frame.x, (frame.x.size - width) // 2, width)
    return Status.OK if min(height, width) > 0 else Status.EMPTY


@kernel(min_scale=float, max_scale=float, min_ratio=float, max_ratio=float)
def cut_random_window(frame: Any, settings: Any) -> int:
    """The crop of RandomResizedCrop: ten tries for an area and a shape, then the middle."""
    height, width = frame.y.size, frame.x.size
    low, high = math.log(settings.min_ratio), math.log(settings.max_ratio)
    for _ in range(10):
        area = height * width * draw_uniform(frame, settings.min_scale, settings.max_scale)
        ratio = math.exp(draw_uniform(frame, low, high))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            cut_axis(frame.y, draw_up_to(frame, height - rows), rows)
            cut_axis(frame.x, draw_up_to(frame, width - columns), columns)
            return Status.OK
    if width / height < settings.min_ratio:
        height = round(width / settings.min_ratio)
    elif width / height > settings.max_ratio:
        width = round(height * settings.max_ratio)
    return _cut_in_middle(frame, height, width)


@kernel(fraction=float)
def cut_center_square(frame: Any, settings: Any) -> int:
    """The crop of FFCV's centre-crop decoder."""
    side = int(settings.fraction * min(frame.y.size, frame.x.size))
    return _cut_in_middle(frame, side, side)


@helper
def _center(axis: Any, size: int) -> None:
    spare = axis.size - size
    cut_axis(axis, round(spare / 2) if spare >= 0 else -(-spare // 2), size)


@kernel(height=int, width=int)
def cut_center(frame: Any, settings: Any) -> int:
    """torchvision's CenterCrop. A small image is padded, with the odd pixel last."""
    _center(frame.y, settings.height)
    _center(frame.x, settings.width)
    return Status.OK


@helper
def _draw_offset(frame: Any, spare: int, before: int, after: int) -> int:
    spare += before + after
    if spare < 0:  # torchvision pads both sides by all that is missing.
        return draw_up_to(frame, -spare) + spare - before
    return draw_up_to(frame, spare) - before


@kernel(height=int, width=int, top=int, bottom=int, left=int, right=int, pad_if_needed=int)
def cut_random(frame: Any, settings: Any) -> int:
    """torchvision's RandomCrop: pad, then cut a uniformly placed window."""
    spare_y, spare_x = frame.y.size - settings.height, frame.x.size - settings.width
    least = min(spare_y + settings.top + settings.bottom, spare_x + settings.left + settings.right)
    if least < 0 and not settings.pad_if_needed:
        return Status.CROP_TOO_LARGE
    cut_axis(frame.y, _draw_offset(frame, spare_y, settings.top, settings.bottom), settings.height)
    cut_axis(frame.x, _draw_offset(frame, spare_x, settings.left, settings.right), settings.width)
    return Status.OK


@kernel(pixels=int)
def shift_randomly(frame: Any, settings: Any) -> int:
    cut_axis(frame.y, _draw_offset(frame, 0, settings.pixels, settings.pixels), frame.y.size)
    cut_axis(frame.x, _draw_offset(frame, 0, settings.pixels, settings.pixels), frame.x.size)
    return Status.OK


@kernel(vertical=int, probability=float)
def flip(frame: Any, settings: Any) -> int:
    if draw_uniform(frame, 0.0, 1.0) < settings.probability:
        axis = frame.y if settings.vertical else frame.x
        axis.flipped = 1 - axis.flipped
    return Status.OK


@helper
def _scale(frame: Any, height: int, width: int) -> int:
    reset_axis(frame.y, frame.y.size, height)
    reset_axis(frame.x, frame.x.size, width)
    return Status.OK if min(height, width) > 0 else Status.EMPTY


@kernel(height=int, width=int)
def scale_to(frame: Any, settings: Any) -> int:
    """Resize a fresh view."""
    return _scale(frame, settings.height, settings.width)


@kernel(short=int, max_long=int)
def scale_short_side(frame: Any, settings: Any) -> int:
    """Resize a fresh view, keeping its shape. Either setting may be 0, for no limit.

    Rounding: the side that follows from the other is truncated, as in torchvision.
    """
    short, long = min(frame.y.size, frame.x.size), max(frame.y.size, frame.x.size)
    if settings.short:
        short, long = settings.short, int(settings.short * long / short)
    if not settings.short or 0 < settings.max_long < long:
        short, long = int(settings.max_long * short / long), settings.max_long
    if frame.x.size <= frame.y.size:
        return _scale(frame, long, short)
    return _scale(frame, short, long)
