"""Coordinate arithmetic on a frame's viewport (see `frame.py`), one axis at a time."""

from enum import IntEnum

from ffcv_bridge.compiler.kernels.vm.frame import Axis, Frame
from ffcv_bridge.compiler.kernels.vm.jit import helper


class Edge(IntEnum):
    """How pixels outside an image are filled."""

    CONSTANT = 0
    EDGE = 1  # aa|abc|cc
    REFLECT = 2  # cb|abc|ba
    SYMMETRIC = 3  # ba|abc|cb
    WRAP = 4  # bc|abc|ab


@helper
def fold(position: int, length: int, edge: int) -> int:
    """Map `position` to a source index by the `edge` mode. Returns -1 for the constant fill."""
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
def reset_axis(axis: Axis, source: int, scaled: int) -> None:
    """Reset `axis` to show a whole source of length `source`, resampled to `scaled`."""
    axis.source = axis.extent = source
    axis.scaled = axis.size = axis.stop = scaled
    axis.origin = axis.start = axis.flipped = axis.offset = 0


@helper
def cut_axis(axis: Axis, offset: int, size: int) -> None:
    """Crop the viewport to `size` pixels from `offset` on. Anything outside it becomes padding."""
    axis.origin += axis.size - offset - size if axis.flipped else offset
    axis.size = size
    axis.start = max(axis.start, axis.origin)
    axis.stop = min(axis.stop, axis.origin + size)


@helper
def is_blank(frame: Frame) -> bool:
    """Whether the viewport contains only padding."""
    return frame.y.stop <= frame.y.start or frame.x.stop <= frame.x.start


@helper
def is_padded(frame: Frame) -> bool:
    y, x = frame.y, frame.x
    return y.stop - y.start < y.size or x.stop - x.start < x.size


@helper
def count_leading_padding(axis: Axis) -> int:
    return axis.origin + axis.size - axis.stop if axis.flipped else axis.start - axis.origin


@helper
def locate_source(frame: Frame, y: int, x: int) -> int:
    return frame.pixels + y * frame.stride + x * frame.pixel_size


@helper
def adopt(frame: Frame, pixels: int, stride: int) -> None:
    """Make the rendered pixels at address `pixels` the source, and reset the viewport."""
    frame.pixels = pixels
    frame.stride = stride
    reset_axis(frame.y, frame.y.size, frame.y.size)
    reset_axis(frame.x, frame.x.size, frame.x.size)
