"""Pillow's antialiasing filters: which source pixels make each output pixel, and their weights.

A filter is named by its radius: 1 is the triangle, 2 the cubic with a = -0.5. Radius 0 stands for
a view that is not resampled.
"""

import math
from typing import Any

import numpy as np

from ffcv_bridge.kernels.intrinsics import pointer
from ffcv_bridge.kernels.jit import helper
from ffcv_bridge.kernels.scratch import reserve

_PILLOW_BITS = 22


@helper
def _evaluate(radius: int, distance: float) -> float:
    x = abs(distance)
    if radius == 1:
        return max(1.0 - x, 0.0)
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2.0 else 0.0


@helper
def _find_reach(axis: Any, radius: int, position: int) -> tuple[int, int, float]:
    """Return the first source pixel under an output pixel's filter, their end, and its centre."""
    scale = axis.source / axis.scaled
    centre, support = (position + 0.5) * scale, radius * max(scale, 1.0)
    first, end = int(centre - support + 0.5), int(centre + support + 0.5)
    return max(first, 0), min(end, axis.source), centre


@helper
def find_span(axis: Any, radius: int) -> tuple[int, int]:
    """Return the range of source pixels that the visible part of the view is made from."""
    if radius == 0:
        return axis.start, axis.stop
    return _find_reach(axis, radius, axis.start)[0], _find_reach(axis, radius, axis.stop - 1)[1]


@helper
def _weigh(axis: Any, radius: int, position: int, weights: Any) -> tuple[int, int]:
    """Write an output pixel's normalised weights; return its first source pixel and their count."""
    first, end, centre = _find_reach(axis, radius, position)
    shrink = 1.0 / max(axis.source / axis.scaled, 1.0)
    total = 0.0
    for i in range(end - first):
        weights[i] = _evaluate(radius, (i + first - centre + 0.5) * shrink)
        total += weights[i]
    for i in range(end - first):
        weights[i] /= total
    return first, end - first


@helper
def _fit_int16(axis: Any, radius: int, weights: Any) -> int:
    """Return the most fractional bits with which all weights of the axis fit an int16."""
    largest = 0.0
    for position in range(axis.scaled):
        for i in range(_weigh(axis, radius, position, weights)[1]):
            largest = max(largest, weights[i])
    bits = 0
    while bits < _PILLOW_BITS and int(0.5 + largest * (2 << bits)) < 1 << 15:
        bits += 1
    return bits


@helper
def build_taps(frame: Any, slot: int, axis: Any, radius: int, int16: int) -> tuple[int, int, int]:
    """Tabulate the visible pixels of `axis` in the order of the output, so that a flip is free.

    Returns the table's address (0 if memory ran out), bytes per entry, and the fractional bits.
    Layout: an entry is int32s: first source pixel, count, weights.
    Rounding: Pillow's 22 bits or, with `int16`, those of torch's uint8 resize.
    """
    longest = 2 * math.ceil(radius * max(axis.source / axis.scaled, 1.0)) + 1
    pitch, count = 4 * (longest + 2), axis.stop - axis.start
    memory = reserve(frame, slot, 8 * longest + pitch * count)
    if not memory:
        return 0, 0, 0
    weights, table = pointer(memory, np.float64), memory + 8 * longest
    bits = _fit_int16(axis, radius, weights) if int16 else _PILLOW_BITS
    for i in range(count):
        position = axis.stop - 1 - i if axis.flipped else axis.start + i
        entry = pointer(table + i * pitch, np.int32)
        entry[0], entry[1] = _weigh(axis, radius, position, weights)
        for tap in range(entry[1]):
            entry[2 + tap] = int(weights[tap] * (1 << bits) + math.copysign(0.5, weights[tap]))
    return table, pitch, bits
