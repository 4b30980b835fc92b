"""Resampling filters: the source pixels (taps) behind each output pixel, and their weights."""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from ffcv_bridge.kernels.vm.intrinsics import pointer
from ffcv_bridge.kernels.vm.jit import helper
from ffcv_bridge.kernels.vm.scratch import reserve

_PILLOW_BITS = 22


class Filter(IntEnum):
    NONE = 0  # The viewport is not resampled.
    ANY = 1  # The viewport may need any pixel of its source.
    BILINEAR = 2  # Pillow's three filters widen when downscaling, and are truncated at the edge.
    BICUBIC = 3  # a = -0.5.
    LANCZOS = 4
    PLAIN_BILINEAR = 5  # These two do not antialias, and repeat the edge.
    PLAIN_BICUBIC = 6  # a = -0.75.
    AREA = 7
    PLAIN_AREA = 8  # OpenCV's AREA if either side is enlarged.
    NEAREST = 9  # Maps the pixel's corner, not its centre, as OpenCV does.
    TORCH_NEAREST = 10  # The same, in float32.


class Weights(IntEnum):
    PILLOW = 0  # Fixed point, with 22 fractional bits.
    INT16 = 1  # As many fractional bits as fit an int16, as in torch's uint8 resize.
    FLOAT = 2


@helper
def _weigh_cubic(distance: float, a: float) -> float:
    x = abs(distance)
    if x < 1.0:
        return ((a + 2) * x - (a + 3)) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * a if x < 2.0 else 0.0


@helper
def _find_support(axis: Any, filter: int) -> float:
    """Half the filter's width, in source pixels."""
    radius = 3 if filter == Filter.LANCZOS else 1
    radius = 2 if filter in (Filter.BICUBIC, Filter.PLAIN_BICUBIC) else radius
    widens = filter <= Filter.LANCZOS or filter == Filter.AREA
    return radius * (max(axis.source / axis.scaled, 1.0) if widens else 1.0)


@helper
def _find_footprint(axis: Any, filter: int, position: int) -> tuple[int, int]:
    """Return the range of pixels under an output pixel's filter. It may exceed the source."""
    scale = axis.source / axis.scaled
    if filter == Filter.TORCH_NEAREST:
        first = min(int(np.float32(position) * np.float32(scale)), axis.source - 1)
        return first, first + 1
    if filter >= Filter.AREA:
        first = int(position * (1 / (axis.scaled / axis.source)))
        if filter == Filter.AREA:
            return first, math.ceil((position + 1) * scale)
        return first, first + (1 if filter == Filter.NEAREST else 2)
    centre, support = (position + 0.5) * scale, _find_support(axis, filter)
    return math.floor(centre - support + 0.5), int(centre + support + 0.5)


@helper
def find_span(axis: Any, filter: int) -> tuple[int, int]:
    """Return the range of source pixels that the visible part of the viewport needs."""
    if filter == Filter.NONE:
        return axis.start, axis.stop
    if filter == Filter.ANY:
        return 0, axis.source
    first = _find_footprint(axis, filter, axis.start)[0]
    end = _find_footprint(axis, filter, axis.stop - 1)[1]
    return max(first, 0), min(end, axis.source)


@helper
def _evaluate(filter: int, scale: float, position: int, pixel: int, first: int) -> float:
    """The weight of a source pixel in the output pixel at `position`, before normalising."""
    distance = pixel - (position + 0.5) * scale + 0.5
    if filter <= Filter.LANCZOS:
        distance *= 1.0 / max(scale, 1.0)
    if filter in (Filter.BILINEAR, Filter.PLAIN_BILINEAR):
        return max(1.0 - abs(distance), 0.0)
    if filter == Filter.LANCZOS:
        return np.sinc(distance) * np.sinc(distance / 3) if -3 <= distance < 3 else 0.0
    if filter < Filter.AREA:
        return _weigh_cubic(distance, -0.5 if filter == Filter.BICUBIC else -0.75)
    if filter == Filter.AREA:
        return max(min(pixel + 1.0, (position + 1) * scale) - max(pixel, position * scale), 0.0)
    if filter >= Filter.NEAREST:
        return 1.0
    # OpenCV rounds to float32 first, so a value just under 1 becomes 1, and then 0.
    excess = max(float(np.float32(position + 1 - (first + 1) / scale)), 0.0) % 1
    return 1 - excess if pixel == first else excess


@helper
def _weigh(axis: Any, filter: int, position: int, weights: Any) -> tuple[int, int]:
    """Write an output pixel's normalised weights; return its first source pixel and their count."""
    low, high = _find_footprint(axis, filter, position)
    first, end = max(low, 0), min(high, axis.source)
    if filter <= Filter.LANCZOS:
        low, high = first, end
    scale, total = axis.source / axis.scaled, 0.0
    for pixel in range(low, high):
        weight, tap = _evaluate(filter, scale, position, pixel, low), min(pixel, end - 1) - first
        is_repeat = pixel > low and (pixel <= first or pixel >= end)
        weights[max(tap, 0)] = weight + (weights[max(tap, 0)] if is_repeat else 0.0)
        total += weight
    for i in range(end - first):
        weights[i] /= total
    return first, end - first


@helper
def _fit_int16(axis: Any, filter: int, weights: Any) -> int:
    """Return the most fractional bits with which all weights of the axis fit an int16."""
    largest = 0.0
    for position in range(axis.scaled):
        for i in range(_weigh(axis, filter, position, weights)[1]):
            largest = max(largest, weights[i])
    bits = 0
    while bits < _PILLOW_BITS and int(0.5 + largest * (2 << bits)) < 1 << 15:
        bits += 1
    return bits


@helper
def build_taps(frame: Any, slot: int, axis: Any, filter: int, kind: int) -> tuple[int, int, int]:
    """Build the taps for the visible pixels of `axis`, in output order so that a flip is free.

    Returns the table's address (0 if memory ran out), bytes per entry, and the fractional bits.
    Layout: an entry is the first source pixel and the count as int32s, then 32-bit weights.
    """
    longest = 2 * math.ceil(_find_support(axis, filter)) + 2
    pitch, count = 4 * (longest + 2), axis.stop - axis.start
    memory = reserve(frame, slot, 8 * longest + pitch * count)
    if not memory:
        return 0, 0, 0
    weights, table = pointer(memory, np.float64), memory + 8 * longest
    bits = _fit_int16(axis, filter, weights) if kind == Weights.INT16 else _PILLOW_BITS
    for i in range(count):
        position = axis.stop - 1 - i if axis.flipped else axis.start + i
        entry = pointer(table + i * pitch, np.int32)
        entry[0], entry[1] = _weigh(axis, filter, position, weights)
        for tap in range(entry[1]):
            if kind == Weights.FLOAT:
                pointer(table + i * pitch, np.float32)[2 + tap] = weights[tap]
            else:
                entry[2 + tap] = int(weights[tap] * (1 << bits) + math.copysign(0.5, weights[tap]))
    return table, pitch, bits
