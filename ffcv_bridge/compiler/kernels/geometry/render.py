"""Kernels that render a viewport without resampling. Layout: HWC, with any number of channels."""

import numpy as np

from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Settings
from ffcv_bridge.compiler.kernels.vm.frame import Axis, Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes, pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Element, helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import STRIPS, find_entry, reserve, reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import (
    adopt,
    count_leading_padding,
    fold,
    is_blank,
    is_padded,
    locate_source,
)


@helper
def start_canvas(frame: Frame, fill: int) -> tuple[int, int, int]:
    """Reserve a canvas for the viewport, and pad it with the pixel at address `fill`.

    Returns its address (0 if memory ran out), its stride, and the address of the visible part.
    """
    size = frame.pixel_size
    stride = frame.x.size * size
    canvas = reserve_canvas(frame, frame.y.size * stride)
    if canvas and is_padded(frame):
        for x in range(frame.x.size):
            for byte in range(size):
                pointer(canvas, np.uint8)[x * size + byte] = pointer(fill, np.uint8)[byte]
        for y in range(1, frame.y.size):
            copy_bytes(canvas + y * stride, canvas, stride)
    top, left = count_leading_padding(frame.y), count_leading_padding(frame.x)
    return canvas, stride, canvas + top * stride + left * size


@helper
def move_to_canvas(frame: Frame) -> bool:
    """Ensure that the source is on a canvas, where it may be modified and read past its end."""
    entry = find_entry(frame, frame.canvas)
    if entry[0] <= frame.pixels < entry[0] + entry[1]:
        return True
    length = frame.x.source * frame.pixel_size
    canvas = reserve_canvas(frame, frame.y.source * length)
    for y in range(frame.y.source if canvas else 0):
        copy_bytes(canvas + y * length, frame.pixels + y * frame.stride, length)
    frame.pixels = canvas
    frame.stride = length
    return canvas != 0


@helper
def _mirror_row(to: Floats, values: Floats, width: int, channels: int) -> None:
    if channels == 3:  # With a constant count the loop vectorises.
        for x in range(width):
            for channel in range(3):
                to[3 * x + channel] = values[3 * (width - 1 - x) + channel]
    else:
        for channel in range(channels):
            for x in range(width):
                to[channels * x + channel] = values[channels * (width - 1 - x) + channel]


@kernel(touches_pixels=True, fill=int, element=Element)
def place_viewport(frame: Frame, settings: Settings) -> int:
    """Render a viewport that is not resampled. A plain crop copies no pixels."""
    y, x = frame.y, frame.x
    element = settings.element
    if not (y.flipped or x.flipped or is_padded(frame)):
        adopt(frame, locate_source(frame, y.start, x.start), frame.stride)
        return Status.OK
    canvas, stride, out = start_canvas(frame, settings.fill)
    if not canvas:
        return Status.OUT_OF_MEMORY
    width = x.stop - x.start
    for row in range(0 if is_blank(frame) else y.stop - y.start):
        source = locate_source(frame, y.stop - 1 - row if y.flipped else y.start + row, x.start)
        to = out + row * stride
        if x.flipped:
            _mirror_row(pointer(to, element), pointer(source, element), width, frame.channels)
        else:
            copy_bytes(to, source, width * frame.pixel_size)
    adopt(frame, canvas, stride)
    return Status.OK


@helper
def _fold_axis(axis: Axis, position: int, edge: int) -> int:
    offset = axis.size - 1 - position if axis.flipped else position
    return fold(axis.origin + offset, axis.source, edge)


@kernel(touches_pixels=True, edge=int, element=Element)
def fold_viewport(frame: Frame, settings: Settings) -> int:
    """Render a viewport that is not resampled, and whose padding repeats the source's pixels."""
    channels = frame.channels
    stride = frame.x.size * frame.pixel_size
    length = frame.x.size * channels
    canvas = reserve_canvas(frame, frame.y.size * stride)
    table = reserve(frame, STRIPS, 8 * length)
    if not (canvas and table):
        return Status.OUT_OF_MEMORY
    columns = pointer(table, np.int64)
    for x in range(frame.x.size):
        first = _fold_axis(frame.x, x, settings.edge) * channels
        for channel in range(channels):
            columns[x * channels + channel] = first + channel
    for y in range(frame.y.size):
        source = locate_source(frame, _fold_axis(frame.y, y, settings.edge), 0)
        row = pointer(source, settings.element)
        to = pointer(canvas + y * stride, settings.element)
        for i in range(length):
            to[i] = row[columns[i]]
    adopt(frame, canvas, stride)
    return Status.OK


@kernel(touches_pixels=True, element=Element)
def interleave_planes(frame: Frame, settings: Settings) -> int:
    """Convert a CHW source to HWC."""
    count = frame.y.source * frame.x.source
    channels = frame.channels
    canvas = reserve_canvas(frame, count * channels * size_of(settings.element))
    if not canvas:
        return Status.OUT_OF_MEMORY
    planes = pointer(frame.pixels, settings.element)
    to = pointer(canvas, settings.element)
    if channels == 3:
        for i in range(count):
            for channel in range(3):
                to[3 * i + channel] = planes[channel * count + i]
    else:
        for channel in range(channels):
            for i in range(count):
                to[channels * i + channel] = planes[channel * count + i]
    frame.pixels = canvas
    return Status.OK


def pack_rgbx(pixels: int, height: int, width: int) -> int:
    """Drop each pixel's fourth byte, in place."""
    for y in range(height):
        row = pointer(pixels + 4 * y * width, np.uint8)
        to = pointer(pixels + 3 * y * width, np.uint8)
        for x in range(width):
            for channel in range(3):
                to[3 * x + channel] = row[4 * x + channel]
    return Status.OK
