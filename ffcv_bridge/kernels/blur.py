"""Kernels that blur. Both directions weigh whole rows, the one across at shifted addresses."""

import math
from typing import Any

import numpy as np

from ffcv_bridge.kernels.frame import Status
from ffcv_bridge.kernels.intrinsics import copy_bytes, multiply_add, pointer
from ffcv_bridge.kernels.jit import Element, helper, inlined, kernel
from ffcv_bridge.kernels.pixels import find_row, single, to_whole
from ffcv_bridge.kernels.scratch import (
    BETWEEN_PASSES,
    STRIPS,
    TAPS_X,
    TAPS_Y,
    reserve,
    reserve_canvas,
)
from ffcv_bridge.kernels.view import Edge, adopt, fold

_SIGMAS = 5.8  # Further out, a weight is lost in float32.


@helper
def _weigh_gaussian(frame: Any, slot: int, sigma: float, size: float) -> tuple[int, int]:
    """Return the address of the weights from the middle outwards, and the radius."""
    radius = int(min(size // 2, _SIGMAS * sigma))
    memory = reserve(frame, slot, 4 * (radius + 1))
    if memory:
        weights, total = pointer(memory, np.float32), 1.0
        weights[0] = 1
        for i in range(1, radius + 1):
            weights[i] = math.exp(-0.5 * (i / sigma) ** 2)
            total += 2.0 * weights[i]
        for i in range(radius + 1):
            weights[i] /= total
    return memory, radius


@inlined
def _extend(row: Any, width: int, channels: int, margin: int, edge: int) -> None:
    """Fill `margin` pixels before and after a row."""
    for i in range(margin):
        for x in (-1 - i, width + i):
            source = fold(x, width, edge)
            for channel in range(channels):
                row[x * channels + channel] = row[source * channels + channel]


@kernel(touches_pixels=True, element=Element)
def blur_gaussian(frame: Any, settings: Any) -> int:
    """Values: sigma, the filter's height and width. Rounding: once, at the end."""
    element, height, channels = settings.element, frame.y.size, frame.channels
    length, stride = frame.x.size * channels, frame.x.size * frame.pixel_size
    taps_y, radius_y = _weigh_gaussian(frame, TAPS_Y, frame.values[0], frame.values[1])
    taps_x, radius_x = _weigh_gaussian(frame, TAPS_X, frame.values[0], frame.values[2])
    margin = radius_x * channels
    canvas, strip = reserve_canvas(frame, height * stride), reserve(frame, STRIPS, 4 * length)
    between = reserve(frame, BETWEEN_PASSES, 4 * (length + 2 * margin))
    if not (canvas and strip and between and taps_y and taps_x):
        return Status.OUT_OF_MEMORY
    down, across = pointer(between + 4 * margin, np.float32), pointer(strip, np.float32)
    for y in range(height):
        row, weight = find_row(frame, y, element), pointer(taps_y, np.float32)[0]
        for i in range(length):
            down[i] = single(row[i]) * weight
        for tap in range(1, radius_y + 1):
            above = find_row(frame, fold(y - tap, height, Edge.REFLECT.value), element)
            below = find_row(frame, fold(y + tap, height, Edge.REFLECT.value), element)
            weight = pointer(taps_y, np.float32)[tap]
            for i in range(length):
                down[i] = multiply_add(single(above[i]) + single(below[i]), weight, down[i])
        _extend(down, frame.x.size, channels, radius_x, Edge.REFLECT.value)
        weight = pointer(taps_x, np.float32)[0]
        for i in range(length):
            across[i] = down[i] * weight
        for tap in range(1, radius_x + 1):
            weight, shift = pointer(taps_x, np.float32)[tap], tap * channels
            for i in range(length):
                across[i] = multiply_add(down[i - shift] + down[i + shift], weight, across[i])
        out = pointer(canvas + y * stride, element)
        for i in range(length):
            out[i] = to_whole(across[i], element)
    adopt(frame, canvas, stride)
    return Status.OK


@helper
def _shape_box(sigma: float) -> tuple[int, int, int]:
    """Pillow's box: its whole radius, the weight of each pixel in it, and of the two outside."""
    variance = single(sigma) * single(sigma) / single(3)
    whole = single(np.floor((single(math.sqrt(12.0 * variance + 1.0)) - 1.0) / 2.0))
    next_whole = whole + single(1)
    part = (whole + next_whole) * (whole * next_whole - single(3) * variance)
    radius = whole + part / (single(6) * (variance - next_whole * next_whole))
    inner = int(single(1 << 24) / (single(2) * radius + single(1)))
    return int(radius), inner, ((1 << 24) - (2 * int(radius) + 1) * inner) // 2


@helper
def _pass_box(out: int, rows: Any, length: int, sums: Any, box: tuple[int, int, int]) -> None:
    """Weigh the rows at the addresses in `rows`: the box's, and one more at each end."""
    last, to = 2 * box[0] + 2, pointer(out, np.uint8)
    inner, outer = np.uint32(box[1]), np.uint32(box[2])
    before, after = pointer(rows[0], np.uint8), pointer(rows[last], np.uint8)
    for i in range(length):
        sums[i] = np.uint32(before[i] + after[i]) * outer + np.uint32(1 << 23)
    for tap in range(1, last):
        row = pointer(rows[tap], np.uint8)
        for i in range(length):
            sums[i] += row[i] * inner
    for i in range(length):
        to[i] = sums[i] >> 24


@kernel(touches_pixels=True)
def blur_with_boxes(frame: Any, settings: Any) -> int:
    """Pillow's Gaussian, for uint8. Values: sigma. Rounding: after each of its six passes."""
    box, height, channels = _shape_box(frame.values[0]), frame.y.size, frame.channels
    reach, length = box[0] + 1, frame.x.size * channels
    strip = reserve(frame, STRIPS, 4 * length)
    line = reserve(frame, BETWEEN_PASSES, length + 2 * reach * channels)
    addresses = reserve(frame, TAPS_Y, 8 * (2 * reach + 1))
    sums, rows = pointer(strip, np.uint32), pointer(addresses, np.int64)
    for number in range(6):
        canvas = reserve_canvas(frame, height * length)
        if not (canvas and strip and line and addresses):
            return Status.OUT_OF_MEMORY
        for y in range(height):
            if number < 3:
                middle = line + reach * channels
                copy_bytes(middle, frame.pixels + y * frame.stride, length)
                _extend(pointer(middle, np.uint8), frame.x.size, channels, reach, Edge.EDGE.value)
            for tap in range(2 * reach + 1):
                below = frame.pixels + min(max(y + tap - reach, 0), height - 1) * frame.stride
                rows[tap] = line + tap * channels if number < 3 else below
            _pass_box(canvas + y * length, rows, length, sums, box)
        adopt(frame, canvas, length)
    return Status.OK
