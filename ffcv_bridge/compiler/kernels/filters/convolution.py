"""Convolution of uint8 images with a list of taps, so that a weight of zero costs nothing.

Each filter pads its image first, so that its inner loop needs no case for the edges.
"""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import Rows, locate_row, swap_canvas
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, kernel
from ffcv_bridge.compiler.kernels.vm.lanes import ROW_LANES, round_lanes, store_lanes, sum_taps
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, allocate, reserve
from ffcv_bridge.compiler.kernels.vm.viewport import Edge, fold


@helper
def pad_image(frame: Frame, source: Rows, margin: int, edge: int) -> Rows:
    """Copy `source`, which has the viewport's size, with `margin` more pixels on every side."""
    height, width = frame.y.size, frame.x.size
    size = frame.pixel_size
    stride = (width + 2 * margin) * size
    padded = reserve(frame, BETWEEN_PASSES, (height + 2 * margin) * stride)
    for y in range(height + 2 * margin):
        row = locate_row(source, fold(y - margin, height, edge))
        out = padded + y * stride + margin * size
        copy_bytes(out, row, width * size)
        for i in range(2 * margin):
            x = i - margin if i < margin else i - margin + width
            copy_bytes(out + x * size, row + fold(x, width, edge) * size, size)
    return padded, stride


@helper
def _list_matrix_taps(frame: Frame, stride: int, offsets: Integers, weights: Floats) -> int:
    count = 0
    for i in range(9):
        offsets[count] = i // 3 * stride + i % 3 * frame.channels
        weights[count] = frame.values[i]
        count += frame.values[i] != 0
    return count


@helper
def _list_line_taps(frame: Frame, stride: int, offsets: Integers, weights: Floats) -> int:
    values = frame.values
    count = 0
    last = int(values[0]) - 1
    start, stop = values[1], values[2]
    for i in range(last + 1):
        along = i * ((stop - start) / last) + start if i < last else stop
        y = min(max(int(np.rint(last // 2 + values[3] * along + values[5])), 0), last)
        x = min(max(int(np.rint(last // 2 + values[4] * along + values[6])), 0), last)
        offsets[count] = y * stride + x * frame.channels
        count += count == 0 or offsets[count] != offsets[count - 1]  # A pixel counts only once.
    for tap in range(count):
        weights[tap] = 1 / count
    return count


@kernel(touches_pixels=True, is_line=int)
def convolve(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: those of a `LineBlur` if `is_line`, or else nine weights.

    Rounding: the sum is float32, and is rounded half to even, as in OpenCV.
    """
    side = int(frame.values[0]) if settings.is_line else 3
    length = frame.x.size * frame.channels
    source, canvas = swap_canvas(frame)
    padded, stride = pad_image(frame, source, side // 2, Edge.REFLECT.value)
    offsets = pointer(allocate(frame, 8 * max(side, 9)), np.int64)
    weights = pointer(allocate(frame, 4 * max(side, 9)), np.float32)
    byte = np.uint8(0)
    if settings.is_line:
        count = _list_line_taps(frame, stride, offsets, weights)
    else:
        count = _list_matrix_taps(frame, stride, offsets, weights)
    for y in range(frame.y.size):
        for i in range(0, length, ROW_LANES):
            total = sum_taps(padded + y * stride + i, byte, offsets, weights, count)
            store_lanes(locate_row(canvas, y) + i, round_lanes(total), byte, -0.0)


@lowers(d.Convolve)
def _lower_matrix(_: d.Convolve, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [convolve(is_line=False)]


@lowers(d.LineBlur)
def _lower_line(_: d.LineBlur, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [convolve(is_line=True)]
