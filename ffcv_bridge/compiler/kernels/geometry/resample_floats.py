"""The kernel that renders a resized viewport in float32, with no rounding between its passes."""

import numpy as np

from ffcv_bridge.compiler.kernels.geometry.render import start_canvas
from ffcv_bridge.compiler.kernels.geometry.taps import Weights, build_taps, find_span
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes, multiply_add, pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Element, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.lanes import (
    PIXEL_LANES,
    add_weighted,
    load_lanes,
    store_lanes,
    zero_lanes,
)
from ffcv_bridge.compiler.kernels.vm.scratch import allocate
from ffcv_bridge.compiler.kernels.vm.viewport import adopt, is_blank, locate_source


@helper
def _sum_rows(frame: Frame, line: int, entry: int, span: tuple[int, int], element: object) -> None:
    """Vertical pass for one taps `entry`: write float32 sums of the columns in `span` to `line`."""
    sums = pointer(line, np.float32)
    length = (span[1] - span[0]) * frame.channels
    for i in range(length):
        sums[i] = 0
    for tap in range(pointer(entry, np.int32)[1]):
        row = pointer(locate_source(frame, pointer(entry, np.int32)[0] + tap, span[0]), element)
        weight = pointer(entry, np.float32)[2 + tap]
        for i in range(length):
            sums[i] = multiply_add(row[i], weight, sums[i])


@inlined
def _sum_pixels(out: int, first: int, entry: int, channels: int, element: object) -> None:
    """Horizontal pass for one taps `entry`, over the float32 pixels from address `first` on."""
    for channel in range(0, channels, PIXEL_LANES):
        total = zero_lanes(PIXEL_LANES)
        for tap in range(pointer(entry, np.int32)[1]):
            values = load_lanes(PIXEL_LANES, first + 4 * (tap * channels + channel), np.float32(0))
            total = add_weighted(total, values, pointer(entry, np.float32)[2 + tap])
        store_lanes(out + channel * size_of(element), total, element, 0.5)


@kernel(touches_pixels=True, filter=int, fill=int, element=Element)
def resample_in_floats(frame: Frame, settings: KernelSettings) -> None:
    """Render a resized viewport. Rounding: only when a uint8 result is stored."""
    canvas, stride, out = start_canvas(frame, settings.fill)
    if not is_blank(frame):
        channels = frame.channels
        size = frame.pixel_size
        width = frame.x.stop - frame.x.start
        span = find_span(frame.x, settings.filter)
        table_y, pitch_y, _ = build_taps(frame, frame.y, settings.filter, Weights.FLOAT)
        table_x, pitch_x, _ = build_taps(frame, frame.x, settings.filter, Weights.FLOAT)
        line = allocate(frame, 4 * channels * (span[1] - span[0]))
        finished = allocate(frame, width * size)  # Vector stores would overwrite padding.
        for y in range(frame.y.stop - frame.y.start):
            _sum_rows(frame, line, table_y + y * pitch_y, span, settings.element)
            for x in range(width):
                entry = table_x + x * pitch_x
                first = line + 4 * channels * (pointer(entry, np.int32)[0] - span[0])
                _sum_pixels(finished + x * size, first, entry, channels, settings.element)
            copy_bytes(out + y * stride, finished, width * size)
    adopt(frame, canvas, stride)
