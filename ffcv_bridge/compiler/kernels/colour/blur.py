"""Separable blur kernels. Both passes sum whole rows; the horizontal pass sums shifted copies."""

import math

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32, locate_row, swap_canvas
from ffcv_bridge.compiler.kernels.geometry.render import move_to_canvas
from ffcv_bridge.compiler.kernels.lowering import implements
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes, pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Element, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.lanes import ROW_LANES, average_rows, store_lanes, sum_taps
from ffcv_bridge.compiler.kernels.vm.scratch import allocate
from ffcv_bridge.compiler.kernels.vm.viewport import Edge, fold

_MAX_SIGMAS = 5.8  # Beyond this many sigmas, a weight is below float32's precision.


@helper
def _compute_gaussian_taps(frame: Frame, sigma: float, size: float) -> tuple[Floats, int]:
    """Return a Gaussian filter's weights, and its radius."""
    radius = int(min(size // 2, _MAX_SIGMAS * sigma)) if sigma > 0 and size > 0 else 0
    weights = pointer(allocate(frame, 4 * (2 * radius + 1)), np.float32)
    total = 0.0
    for i in range(2 * radius + 1):
        weights[i] = math.exp(-0.5 * ((i - radius) / sigma) ** 2) if radius else 1.0
        total += weights[i]
    for i in range(2 * radius + 1):
        weights[i] /= total
    return weights, radius


@inlined
def _extend(row: Floats, width: int, channels: int, margin: int, edge: int) -> None:
    """Fill `margin` pixels before and after a row."""
    for i in range(margin):
        for x in (-1 - i, width + i):
            source = fold(x, width, edge)
            for channel in range(channels):
                row[x * channels + channel] = row[source * channels + channel]


@implements(d.GaussianBlur)
@kernel(touches_pixels=True, element=Element)
def blur_gaussian(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: sigma, the filter's height and width. Rounding: once, at the end."""
    element = settings.element
    height = frame.y.size
    channels = frame.channels
    length = frame.x.size * channels
    weights_y, radius_y = _compute_gaussian_taps(frame, frame.values[0], frame.values[1])
    weights_x, radius_x = _compute_gaussian_taps(frame, frame.values[0], frame.values[2])
    rows = pointer(allocate(frame, 8 * (2 * radius_y + 1)), np.int64)
    shifts = pointer(allocate(frame, 8 * (2 * radius_x + 1)), np.int64)
    margin = radius_x * channels
    line = allocate(frame, 4 * (length + 2 * margin)) + 4 * margin
    for tap in range(2 * radius_x + 1):
        shifts[tap] = 4 * (tap * channels - margin)
    move_to_canvas(frame)
    source, canvas = swap_canvas(frame)
    for y in range(height):
        for tap in range(2 * radius_y + 1):
            rows[tap] = locate_row(source, fold(y + tap - radius_y, height, Edge.REFLECT.value))
        for i in range(0, length, ROW_LANES):
            total = sum_taps(i * size_of(element), element, rows, weights_y, 2 * radius_y + 1)
            store_lanes(line + 4 * i, total, f32(0), 0.0)
        _extend(pointer(line, np.float32), frame.x.size, channels, radius_x, Edge.REFLECT.value)
        for i in range(0, length, ROW_LANES):
            total = sum_taps(line + 4 * i, f32(0), shifts, weights_x, 2 * radius_x + 1)
            store_lanes(locate_row(canvas, y) + i * size_of(element), total, element, 0.5)


@helper
def _compute_box(sigma: float) -> tuple[int, int, int]:
    """Pillow's box filter: its integer radius, the inner pixels' weight, and the two ends'."""
    variance = f32(sigma) * f32(sigma) / f32(3)
    whole = f32(np.floor((f32(math.sqrt(12.0 * variance + 1.0)) - 1.0) / 2.0))
    next_whole = whole + f32(1)
    part = (whole + next_whole) * (whole * next_whole - f32(3) * variance)
    radius = whole + part / (f32(6) * (variance - next_whole * next_whole))
    inner = int(f32(1 << 24) / (f32(2) * radius + f32(1)))
    return int(radius), inner, ((1 << 24) - (2 * int(radius) + 1) * inner) // 2


@inlined
def _apply_box(out: int, rows: Integers, length: int, box: tuple[int, int, int]) -> None:
    """One box-filter pass. `rows` has the addresses of the box's rows, plus one at each end."""
    for i in range(0, length, ROW_LANES):
        average_rows(out + i, rows, i, 2 * box[0] + 1, box[1], box[2])


@implements(d.BoxBlur)
@kernel(touches_pixels=True)
def blur_with_boxes(frame: Frame, settings: KernelSettings) -> None:
    """Pillow's Gaussian, for uint8. Parameters: sigma. Rounding: after each of its six passes."""
    box = _compute_box(frame.values[0])
    height = frame.y.size
    channels = frame.channels
    reach = box[0] + 1
    length = frame.x.size * channels
    margin = reach * channels
    line = allocate(frame, length + 2 * margin) + margin
    spare = allocate(frame, length + 2 * margin) + margin
    rows = pointer(allocate(frame, 8 * (2 * reach + 1)), np.int64)
    source, canvas = swap_canvas(frame)
    for y in range(height):  # The three horizontal passes are made in one go, a row at a time.
        copy_bytes(line, locate_row(source, y), length)
        for step in range(3):
            _extend(pointer(line, np.uint8), frame.x.size, channels, reach, Edge.EDGE.value)
            for tap in range(2 * reach + 1):
                rows[tap] = line + (tap - reach) * channels
            _apply_box(locate_row(canvas, y) if step == 2 else spare, rows, length, box)
            line, spare = spare, line
    for _ in range(3):
        source, canvas = swap_canvas(frame)
        for y in range(height):
            for tap in range(2 * reach + 1):
                rows[tap] = locate_row(source, min(max(y + tap - reach, 0), height - 1))
            _apply_box(locate_row(canvas, y), rows, length, box)
