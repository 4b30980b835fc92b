"""The mean of a square, for uint8. Partial sums are shared, so a large square costs little more."""

import math

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32, locate_row, swap_canvas
from ffcv_bridge.compiler.kernels.filters.convolution import pad_image
from ffcv_bridge.compiler.kernels.lowering import implements
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import kernel
from ffcv_bridge.compiler.kernels.vm.lanes import ROW_LANES, store_lanes, sum_taps
from ffcv_bridge.compiler.kernels.vm.scratch import allocate
from ffcv_bridge.compiler.kernels.vm.viewport import Edge


@implements(d.MeanBlur)
@kernel(touches_pixels=True)
def blur_to_mean(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the square's side, which is odd. Rounding: once, at the end.

    Each column has a running sum. Runs of about sqrt(side) columns are summed next, and a square
    is then a few runs and a few single columns.
    """
    side = int(frame.values[0])
    channels = frame.channels
    byte = np.uint8(0)
    length = frame.x.size * channels
    source, canvas = swap_canvas(frame)
    padded, stride = pad_image(frame, source, side // 2, Edge.REFLECT.value)
    line_size = 4 * (stride + ROW_LANES)
    line = allocate(frame, 2 * line_size)  # The sums of columns, and then those of runs.
    run = int(math.sqrt(side))
    runs = side // run if side > 7 else 0  # In a small square, the extra pass would save nothing.
    columns = pointer(allocate(frame, 8 * side), np.int64)
    parts = pointer(allocate(frame, 8 * side), np.int64)
    sums = pointer(line, np.float32)
    weights = pointer(allocate(frame, 4 * side), np.float32)
    ones = pointer(allocate(frame, 4 * side), np.float32)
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
            store_lanes(locate_row(canvas, y) + i, total, byte, 0.5)
