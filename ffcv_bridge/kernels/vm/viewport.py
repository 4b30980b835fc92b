"""Arithmetic on a frame's lazy view, one axis at a time."""

from enum import IntEnum
from typing import Any

from ffcv_bridge.kernels.vm.jit import helper


class Edge(IntEnum):
    """What lies outside an image."""

    CONSTANT = 0
    EDGE = 1  # aa|abc|cc
    REFLECT = 2  # cb|abc|ba
    SYMMETRIC = 3  # ba|abc|cb
    WRAP = 4  # bc|abc|ab


@helper
def fold(position: int, length: int, edge: int) -> int:
    """Return the pixel that shows at `position`, or -1 for the constant."""
    if 0 <= position < length:
        return position
    if edge == Edge.CONSTANT:
        return -1
    if edge == Edge.EDGE or length == 1:
        return 0 if position < 0 else length - 1
    if edge == Edge.WRAP:
        return position % length
    repeats_edge = int(edge == Edge.SYMMETRIC)
    period = 2 * (length - 1 + repeats_edge)
    position %= period
    return position if position < length else period - repeats_edge - position


@helper
def reset_axis(axis: Any, source: int, scaled: int) -> None:
    """Show the whole of a source of length `source`, resampled to `scaled`."""
    axis.source = source
    axis.scaled = axis.size = axis.stop = scaled
    axis.origin = axis.start = axis.flipped = 0


@helper
def cut_axis(axis: Any, offset: int, size: int) -> None:
    """Keep `size` pixels of the view from `offset` on. What lies outside the view is padding."""
    axis.origin += axis.size - offset - size if axis.flipped else offset
    axis.size = size
    axis.start = max(axis.start, axis.origin)
    axis.stop = min(axis.stop, axis.origin + size)


@helper
def is_blank(frame: Any) -> bool:
    """Whether the view shows nothing but padding."""
    return frame.y.stop <= frame.y.start or frame.x.stop <= frame.x.start


@helper
def is_padded(frame: Any) -> bool:
    y, x = frame.y, frame.x
    return y.stop - y.start < y.size or x.stop - x.start < x.size


@helper
def count_leading_padding(axis: Any) -> int:
    return axis.origin + axis.size - axis.stop if axis.flipped else axis.start - axis.origin


@helper
def locate_source(frame: Any, y: int, x: int) -> int:
    return frame.pixels + y * frame.stride + x * frame.pixel_size


@helper
def adopt(frame: Any, pixels: int, stride: int) -> None:
    """Make the rendered view, now at `pixels`, the source of a fresh one."""
    frame.pixels = pixels
    frame.stride = stride
    reset_axis(frame.y, frame.y.size, frame.y.size)
    reset_axis(frame.x, frame.x.size, frame.x.size)
