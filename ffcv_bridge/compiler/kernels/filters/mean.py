"""The mean of a square, for uint8. Partial sums are shared, so a large square costs little more."""

import math

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32
from ffcv_bridge.compiler.kernels.filters.convolution import sum_taps
from ffcv_bridge.compiler.kernels.filters.padding import find_padded_stride, pad_image
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Settings
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, kernel
from ffcv_bridge.compiler.kernels.vm.lanes import ROW_LANES, store_lanes
from ffcv_bridge.compiler.kernels.vm.scratch import STRIPS, TAPS_X, TAPS_Y, reserve, reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import Edge, adopt


@kernel(touches_pixels=True)
def blur_to_mean(frame: Frame, settings: Settings) -> int:
    """Parameters: the square's side, which is odd. Rounding: once, at the end.

    Each column has a running sum. Runs of about sqrt(side) columns are summed next, and a square
    is then a few runs and a few single columns.
    """
    side = int(frame.values[0])
    channels = frame.channels
    byte = np.uint8(0)
    length = frame.x.size * channels
    stride = find_padded_stride(frame, side // 2)
    padded = pad_image(frame, frame.pixels, frame.stride, side // 2, Edge.REFLECT.value)
    line_size = 4 * (stride + ROW_LANES)
    line = reserve(frame, STRIPS, 2 * line_size)  # The sums of columns, and then those of runs.
    taps = reserve(frame, TAPS_Y, 16 * side), reserve(frame, TAPS_X, 8 * side)
    canvas = reserve_canvas(frame, frame.y.size * length)
    if not (padded and line and taps[0] and taps[1] and canvas):
        return Status.OUT_OF_MEMORY
    run = int(math.sqrt(side))
    runs = side // run if side > 7 else 0  # In a small square, the extra pass would save nothing.
    columns = pointer(taps[0], np.int64)
    parts = pointer(taps[0] + 8 * side, np.int64)
    sums = pointer(line, np.float32)
    weights = pointer(taps[1], np.float32)
    ones = pointer(taps[1] + 4 * side, np.float32)
    for tap in range(side):
        columns[tap] = 4 * tap * channels
        ones[tap] = 1
        weights[tap] = 1 / (side * side)
        column = tap * run if tap < runs else tap + runs * (run - 1)
        parts[tap] = 4 * column * channels + (line_size if tap < runs else 0)
    for i in range(line_size // 2):
        sums[i] = 0
    for y in range(1 - side, frame.y.size):
        # A float32 holds these sums exactly, so no error builds up.
        entering = pointer(padded + (y + side - 1) * stride, byte)
        leaving = pointer(padded + max(y - 1, 0) * stride, byte)
        share = f32(y > 0)
        for i in range(stride):
            sums[i] += f32(entering[i]) - share * f32(leaving[i])
        if y < 0:
            continue
        for i in range(0, stride - (run - 1) * channels if runs else 0, ROW_LANES):
            total = sum_taps(line + 4 * i, f32(0), columns, ones, run)
            store_lanes(line + line_size + 4 * i, total, f32(0), 0.0)
        for i in range(0, length, ROW_LANES):
            total = sum_taps(line + 4 * i, f32(0), parts, weights, side - runs * (run - 1))
            store_lanes(canvas + y * length + i, total, byte, 0.5)
    adopt(frame, canvas, length)
    return Status.OK


@lowers(d.MeanBlur)
def _lower_mean(_: d.MeanBlur, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [blur_to_mean()]
