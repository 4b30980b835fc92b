"""Separable blur kernels. Both passes sum whole rows; the horizontal pass sums shifted copies."""

import math

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32
from ffcv_bridge.compiler.kernels.geometry.render import move_to_canvas
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers, Settings
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes, pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Element, Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.lanes import (
    ROW_LANES,
    add_weighted,
    average_rows,
    load_lanes,
    store_lanes,
    zero_lanes,
)
from ffcv_bridge.compiler.kernels.vm.scratch import (
    BETWEEN_PASSES,
    STRIPS,
    TAPS_X,
    TAPS_Y,
    reserve,
    reserve_canvas,
)
from ffcv_bridge.compiler.kernels.vm.viewport import Edge, adopt, fold

_MAX_SIGMAS = 5.8  # Beyond this many sigmas, a weight is below float32's precision.


@helper
def _compute_gaussian_taps(frame: Frame, slot: int, sigma: float, size: float) -> tuple[int, int]:
    """Compute Gaussian weights in a scratch `slot`. Returns their address, and the radius."""
    radius = int(min(size // 2, _MAX_SIGMAS * sigma)) if sigma > 0 and size > 0 else 0
    memory = reserve(frame, slot, 4 * (2 * radius + 1))
    if memory:
        weights = pointer(memory, np.float32)
        total = 0.0
        for i in range(2 * radius + 1):
            weights[i] = math.exp(-0.5 * ((i - radius) / sigma) ** 2) if radius else 1.0
            total += weights[i]
        for i in range(2 * radius + 1):
            weights[i] /= total
    return memory, radius


@inlined
def _extend(row: Floats, width: int, channels: int, margin: int, edge: int) -> None:
    """Fill `margin` pixels before and after a row."""
    for i in range(margin):
        for x in (-1 - i, width + i):
            source = fold(x, width, edge)
            for channel in range(channels):
                row[x * channels + channel] = row[source * channels + channel]


@inlined
def _weigh_rows(
    out: int, to: object, rows: Integers, element: object, taps: tuple[int, int], length: int
) -> None:
    """Write the weighted sum of `rows` (addresses). `to`, `element`: output and input types."""
    weights = pointer(taps[0], np.float32)
    radius = taps[1]
    for i in range(0, length, ROW_LANES):
        total = zero_lanes(ROW_LANES)
        for tap in range(2 * radius + 1):
            values = load_lanes(ROW_LANES, rows[tap] + i * size_of(element), element)
            total = add_weighted(total, values, weights[tap])
        store_lanes(out + i * size_of(to), total, to, 0.5)


@kernel(touches_pixels=True, element=Element)
def blur_gaussian(frame: Frame, settings: Settings) -> int:
    """Parameters: sigma, the filter's height and width. Rounding: once, at the end."""
    element = settings.element
    height = frame.y.size
    channels = frame.channels
    length = frame.x.size * channels
    stride = frame.x.size * frame.pixel_size
    taps_y = _compute_gaussian_taps(frame, TAPS_Y, frame.values[0], frame.values[1])
    taps_x = _compute_gaussian_taps(frame, TAPS_X, frame.values[0], frame.values[2])
    margin = taps_x[1] * channels
    between = reserve(frame, BETWEEN_PASSES, 4 * (length + 2 * margin))
    addresses = reserve(frame, STRIPS, 16 * max(taps_y[1], taps_x[1]) + 8)
    canvas = reserve_canvas(frame, height * stride) if move_to_canvas(frame) else 0
    if not (canvas and addresses and between and taps_y[0] and taps_x[0]):
        return Status.OUT_OF_MEMORY
    rows = pointer(addresses, np.int64)
    line = between + 4 * margin
    for y in range(height):
        for tap in range(2 * taps_y[1] + 1):
            row = fold(y + tap - taps_y[1], height, Edge.REFLECT.value)
            rows[tap] = frame.pixels + row * frame.stride
        _weigh_rows(line, f32(0), rows, element, taps_y, length)
        _extend(pointer(line, np.float32), frame.x.size, channels, taps_x[1], Edge.REFLECT.value)
        for tap in range(2 * taps_x[1] + 1):
            rows[tap] = between + 4 * tap * channels
        _weigh_rows(canvas + y * stride, element, rows, f32(0), taps_x, length)
    adopt(frame, canvas, stride)
    return Status.OK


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


@kernel(touches_pixels=True)
def blur_with_boxes(frame: Frame, settings: Settings) -> int:
    """Pillow's Gaussian, for uint8. Parameters: sigma. Rounding: after each of its six passes."""
    box = _compute_box(frame.values[0])
    height = frame.y.size
    channels = frame.channels
    reach = box[0] + 1
    length = frame.x.size * channels
    margin = reach * channels
    lines = reserve(frame, STRIPS, length + 2 * margin), reserve(frame, TAPS_X, length + 2 * margin)
    addresses = reserve(frame, TAPS_Y, 8 * (2 * reach + 1))
    rows = pointer(addresses, np.int64)
    for number in range(4):  # The three horizontal passes are made in one go, a row at a time.
        canvas = reserve_canvas(frame, height * length)
        if not (canvas and lines[0] and lines[1] and addresses):
            return Status.OUT_OF_MEMORY
        for y in range(height):
            if number == 0:
                copy_bytes(lines[0] + margin, frame.pixels + y * frame.stride, length)
            for step in range(3 if number == 0 else 1):
                line = lines[step % 2]
                out = canvas + y * length
                if number == 0:
                    row = pointer(line + margin, np.uint8)
                    _extend(row, frame.x.size, channels, reach, Edge.EDGE.value)
                    out = out if step == 2 else lines[1 - step] + margin
                for tap in range(2 * reach + 1):
                    below = frame.pixels + min(max(y + tap - reach, 0), height - 1) * frame.stride
                    rows[tap] = below if number else line + tap * channels
                _apply_box(out, rows, length, box)
        adopt(frame, canvas, length)
    return Status.OK


@lowers(d.GaussianBlur)
def _lower_gaussian(_: d.GaussianBlur, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [blur_gaussian(element=pixels.element)]


@lowers(d.BoxBlur)
def _lower_boxes(_: d.BoxBlur, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [blur_with_boxes()]
