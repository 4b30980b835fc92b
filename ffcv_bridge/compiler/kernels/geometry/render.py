"""Kernels that render a viewport without resampling. Layout: HWC, with any number of channels."""

import numpy as np

from ffcv_bridge.compiler.kernels.vm.arguments import Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Axis, Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes, pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Element, helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import allocate, find_entry, reserve_canvas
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

    Returns its address, its stride, and the address of the visible part.
    """
    size = frame.pixel_size
    stride = frame.x.size * size
    canvas = reserve_canvas(frame, frame.y.size * stride)
    if is_padded(frame):
        for x in range(frame.x.size):
            for byte in range(size):
                pointer(canvas, np.uint8)[x * size + byte] = pointer(fill, np.uint8)[byte]
        for y in range(1, frame.y.size):
            copy_bytes(canvas + y * stride, canvas, stride)
    top, left = count_leading_padding(frame.y), count_leading_padding(frame.x)
    return canvas, stride, canvas + top * stride + left * size


@helper
def move_to_canvas(frame: Frame) -> None:
    """Ensure that the source is on a canvas, where it may be modified and read past its end."""
    entry = find_entry(frame, frame.canvas)
    if entry[0] <= frame.pixels < entry[0] + entry[1]:
        return
    length = frame.x.source * frame.pixel_size
    canvas = reserve_canvas(frame, frame.y.source * length)
    for y in range(frame.y.source):
        copy_bytes(canvas + y * length, frame.pixels + y * frame.stride, length)
    frame.pixels = canvas
    frame.stride = length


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
def place_viewport(frame: Frame, settings: KernelSettings) -> None:
    """Render a viewport that is not resampled. A plain crop copies no pixels."""
    y, x = frame.y, frame.x
    element = settings.element
    if not (y.flipped or x.flipped or is_padded(frame)):
        adopt(frame, locate_source(frame, y.start, x.start), frame.stride)
        return
    canvas, stride, out = start_canvas(frame, settings.fill)
    width = x.stop - x.start
    for row in range(0 if is_blank(frame) else y.stop - y.start):
        source = locate_source(frame, y.stop - 1 - row if y.flipped else y.start + row, x.start)
        to = out + row * stride
        if x.flipped:
            _mirror_row(pointer(to, element), pointer(source, element), width, frame.channels)
        else:
            copy_bytes(to, source, width * frame.pixel_size)
    adopt(frame, canvas, stride)


@helper
def _fold_axis(axis: Axis, position: int, edge: int) -> int:
    offset = axis.size - 1 - position if axis.flipped else position
    return fold(axis.origin + offset, axis.source, edge)


@kernel(touches_pixels=True, edge=int, element=Element)
def fold_viewport(frame: Frame, settings: KernelSettings) -> None:
    """Render a viewport that is not resampled, and whose padding repeats the source's pixels."""
    channels = frame.channels
    stride = frame.x.size * frame.pixel_size
    length = frame.x.size * channels
    canvas = reserve_canvas(frame, frame.y.size * stride)
    columns = pointer(allocate(frame, 8 * length), np.int64)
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


@kernel(touches_pixels=True, element=Element)
def interleave_planes(frame: Frame, settings: KernelSettings) -> None:
    """Convert a CHW source to HWC."""
    count = frame.y.source * frame.x.source
    channels = frame.channels
    canvas = reserve_canvas(frame, count * channels * size_of(settings.element))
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


def pack_rgbx(pixels: int, height: int, width: int) -> None:
    """Drop each pixel's fourth byte, in place."""
    for y in range(height):
        row = pointer(pixels + 4 * y * width, np.uint8)
        to = pointer(pixels + 3 * y * width, np.uint8)
        for x in range(width):
            for channel in range(3):
                to[3 * x + channel] = row[4 * x + channel]
