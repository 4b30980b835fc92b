"""Kernels that turn a view into pixels. Layout: HWC uint8, with any number of channels."""

from typing import Any

import numpy as np

from ffcv_bridge.kernels.frame import Status
from ffcv_bridge.kernels.intrinsics import copy_bytes, pointer
from ffcv_bridge.kernels.jit import helper, kernel
from ffcv_bridge.kernels.scratch import reserve_canvas
from ffcv_bridge.kernels.view import (
    adopt,
    count_leading_padding,
    is_blank,
    is_padded,
    locate_source,
)


@helper
def start_canvas(frame: Any, fill: int) -> tuple[int, int, int]:
    """Reserve room for the view and pad it with the pixel at address `fill`.

    Returns its address (0 if memory ran out), its stride, and the address of the visible part.
    """
    stride = frame.x.size * frame.channels
    canvas = reserve_canvas(frame, frame.y.size * stride)
    if canvas and is_padded(frame):
        for x in range(frame.x.size):
            for channel in range(frame.channels):
                level = pointer(fill, np.uint8)[channel]
                pointer(canvas, np.uint8)[x * frame.channels + channel] = level
        for y in range(1, frame.y.size):
            copy_bytes(canvas + y * stride, canvas, stride)
    top, left = count_leading_padding(frame.y), count_leading_padding(frame.x)
    return canvas, stride, canvas + top * stride + left * frame.channels


@helper
def _mirror_row(out: int, source: int, width: int, channels: int) -> None:
    to, levels = pointer(out, np.uint8), pointer(source, np.uint8)
    if channels == 3:  # With a constant count the loop vectorises.
        for x in range(width):
            for channel in range(3):
                to[3 * x + channel] = levels[3 * (width - 1 - x) + channel]
    else:
        for channel in range(channels):
            for x in range(width):
                to[channels * x + channel] = levels[channels * (width - 1 - x) + channel]


@kernel(touches_pixels=True, fill=int)
def place_view(frame: Any, settings: Any) -> int:
    """Render a view that is not resampled. A plain crop moves no pixel."""
    y, x = frame.y, frame.x
    if not (y.flipped or x.flipped or is_padded(frame)):
        adopt(frame, locate_source(frame, y.start, x.start), frame.stride)
        return Status.OK
    canvas, stride, out = start_canvas(frame, settings.fill)
    if not canvas:
        return Status.OUT_OF_MEMORY
    for row in range(0 if is_blank(frame) else y.stop - y.start):
        source = locate_source(frame, y.stop - 1 - row if y.flipped else y.start + row, x.start)
        if x.flipped:
            _mirror_row(out + row * stride, source, x.stop - x.start, frame.channels)
        else:
            copy_bytes(out + row * stride, source, (x.stop - x.start) * frame.channels)
    adopt(frame, canvas, stride)
    return Status.OK
