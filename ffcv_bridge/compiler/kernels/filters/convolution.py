"""Convolution of uint8 images with a list of taps, so that a weight of zero costs nothing."""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.filters.padding import find_padded_stride, pad_image
from ffcv_bridge.compiler.kernels.filters.vectors import round_lanes
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers, Settings
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.lanes import (
    ROW_LANES,
    add_weighted,
    load_lanes,
    store_lanes,
    zero_lanes,
)
from ffcv_bridge.compiler.kernels.vm.scratch import TAPS_X, TAPS_Y, reserve, reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import Edge, adopt


@inlined
def sum_taps(
    source: int, element: object, offsets: Integers, weights: Floats, count: int
) -> object:
    """Return the weighted sum of `count` vectors of `ROW_LANES`, at byte offsets from `source`."""
    total = zero_lanes(ROW_LANES)
    for tap in range(count):
        values = load_lanes(ROW_LANES, source + offsets[tap], element)
        total = add_weighted(total, values, weights[tap])
    return total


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
def convolve(frame: Frame, settings: Settings) -> int:
    """Parameters: those of a `LineBlur` if `is_line`, or else nine weights.

    Rounding: the sum is float32, and is rounded half to even, as in OpenCV.
    """
    side = int(frame.values[0]) if settings.is_line else 3
    length = frame.x.size * frame.channels
    stride = find_padded_stride(frame, side // 2)
    padded = pad_image(frame, frame.pixels, frame.stride, side // 2, Edge.REFLECT.value)
    taps = reserve(frame, TAPS_Y, 8 * max(side, 9)), reserve(frame, TAPS_X, 4 * max(side, 9))
    canvas = reserve_canvas(frame, frame.y.size * length)
    if not (padded and taps[0] and taps[1] and canvas):
        return Status.OUT_OF_MEMORY
    offsets = pointer(taps[0], np.int64)
    weights = pointer(taps[1], np.float32)
    byte = np.uint8(0)
    if settings.is_line:
        count = _list_line_taps(frame, stride, offsets, weights)
    else:
        count = _list_matrix_taps(frame, stride, offsets, weights)
    for y in range(frame.y.size):
        for i in range(0, length, ROW_LANES):
            total = sum_taps(padded + y * stride + i, byte, offsets, weights, count)
            store_lanes(canvas + y * length + i, round_lanes(total), byte, -0.0)
    adopt(frame, canvas, length)
    return Status.OK


@lowers(d.Convolve)
def _lower_matrix(_: d.Convolve, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [convolve(is_line=False)]


@lowers(d.LineBlur)
def _lower_line(_: d.LineBlur, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [convolve(is_line=True)]
