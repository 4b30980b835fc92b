"""Kernels that write a rendered view to its place in the batch."""

from typing import Any

import numpy as np

from ffcv_bridge.kernels.frame import Status
from ffcv_bridge.kernels.intrinsics import copy_bytes, pointer
from ffcv_bridge.kernels.jit import helper, kernel


@kernel(touches_pixels=True)
def store_pixels(frame: Any, settings: Any) -> int:
    """Layout: HWC uint8."""
    length = frame.x.size * frame.channels
    for y in range(frame.y.size):
        copy_bytes(frame.destination + y * length, frame.pixels + y * frame.stride, length)
    return Status.OK


@helper
def _look_up(frame: Any, settings: Any, element: Any) -> None:
    height, width, channels = frame.y.size, frame.x.size, frame.channels
    table, out = pointer(settings.table, element), pointer(frame.destination, element)
    step, plane = (1, height * width) if settings.planar else (channels, 1)
    for y in range(height):
        row, first = pointer(frame.pixels + y * frame.stride, np.uint8), y * width * step
        if channels == 3:
            for x in range(width):
                red, green, blue = row[3 * x], row[3 * x + 1], row[3 * x + 2]
                position = first + x * step
                out[position] = table[red]
                out[position + plane] = table[256 + green]
                out[position + 2 * plane] = table[512 + blue]
        else:
            for channel in range(channels):
                for x in range(width):
                    level = row[channels * x + channel]
                    out[first + x * step + channel * plane] = table[256 * channel + level]


@kernel(touches_pixels=True, table=int, item_size=int, planar=int)
def store_through_table(frame: Any, settings: Any) -> int:
    """Write `table[channel, level]` for each value, as bits, so the table may be of any type.

    Layout: CHW if `planar`, else HWC.
    """
    if settings.item_size == 1:
        _look_up(frame, settings, np.uint8)
    elif settings.item_size == 2:
        _look_up(frame, settings, np.uint16)
    elif settings.item_size == 4:
        _look_up(frame, settings, np.uint32)
    else:
        _look_up(frame, settings, np.uint64)
    return Status.OK
