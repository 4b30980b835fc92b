"""Resampling filters: the source pixels (taps) behind each output pixel, and their weights."""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers
from ffcv_bridge.compiler.kernels.vm.frame import Axis, Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import helper, inlined
from ffcv_bridge.compiler.kernels.vm.scratch import allocate

PILLOW_BITS = 22


class Filter(IntEnum):
    NONE = 0  # The viewport is not resampled.
    ANY = 1  # The viewport may need any pixel of its source.
    BOX = 2  # Pillow's filters, up to LANCZOS, widen when downscaling and end at the image's edge.
    BILINEAR = 3
    HAMMING = 4
    BICUBIC = 5  # a = -0.5.
    MKS2013 = 6  # Costella's Magic Kernel Sharp.
    MKS2021 = 7
    LANCZOS = 8
    PLAIN_BILINEAR = 9  # These two do not antialias, and repeat the edge.
    PLAIN_BICUBIC = 10  # a = -0.75.
    AREA = 11
    PLAIN_AREA = 12  # OpenCV's AREA if either side is enlarged.
    NEAREST = 13  # Maps the pixel's corner, not its centre, as OpenCV does.
    TORCH_NEAREST = 14  # The same, in float32.


# Half of each filter's width, before it widens.
_RADII = 0.0, 0.0, 0.5, 1.0, 1.0, 2.0, 2.5, 4.5, 3.0, 1.0, 2.0, 1.0, 1.0, 1.0, 1.0


class Weights(IntEnum):
    PILLOW = 0  # Fixed point, with 22 fractional bits.
    INT16 = 1  # As many fractional bits as fit an int16, as in torch's uint8 resize.
    FLOAT = 2


@inlined
def _weigh_cubic(distance: float, a: float) -> float:
    x = abs(distance)
    if x < 1.0:
        return ((a + 2) * x - (a + 3)) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * a if x < 2.0 else 0.0


@helper
def _weigh_magic(distance: float, is_2013: bool) -> float:
    x = abs(distance)
    if x < 0.5:
        return 17 / 16 - 7 / 4 * x * x if is_2013 else 577 / 576 - 239 / 144 * x * x
    if x < 1.5:
        return (1 - x) * (7 / 4 - x) if is_2013 else 35 / 36 * (x - 1) * (x - 239 / 140)
    if x < 2.5:
        return -(x - 2.5) * (x - 2.5) / 8 if is_2013 else (x - 2) * (65 / 24 - x) / 6
    if is_2013 or x >= 4.5:
        return 0.0
    return (x - 3) * (x - 15 / 4) / 36 if x < 3.5 else -(x - 4.5) * (x - 4.5) / 288


@helper
def _sinc(x: float) -> float:
    return math.sin(x * math.pi) / (x * math.pi) if x else 1.0


@helper
def _find_support(axis: Axis, filter: int) -> float:
    """Half the filter's width, in source pixels."""
    widens = filter <= Filter.LANCZOS or filter == Filter.AREA
    return _RADII[filter] * (max(axis.extent / axis.scaled, 1.0) if widens else 1.0)


@helper
def _find_footprint(axis: Axis, filter: int, position: int) -> tuple[int, int]:
    """Return the range of pixels under an output pixel's filter. It may exceed the source."""
    scale = axis.extent / axis.scaled
    if filter == Filter.TORCH_NEAREST:
        first = min(int(np.float32(position) * np.float32(scale)), axis.source - 1)
        return first, first + 1
    if filter >= Filter.AREA:
        first = int(position * (1 / (axis.scaled / axis.extent)))
        if filter == Filter.AREA:
            return first, min(math.ceil((position + 1) * scale), axis.source)
        return first, first + (1 if filter == Filter.NEAREST else 2)
    centre = axis.offset + (position + 0.5) * scale
    support = _find_support(axis, filter)
    return math.floor(centre - support + 0.5), int(centre + support + 0.5)


@helper
def find_span(axis: Axis, filter: int) -> tuple[int, int]:
    """Return the range of source pixels that the visible part of the viewport needs."""
    if filter == Filter.NONE:
        return axis.start, axis.stop
    if filter == Filter.ANY:
        return 0, axis.source
    first = _find_footprint(axis, filter, axis.start)[0]
    end = _find_footprint(axis, filter, axis.stop - 1)[1]
    return max(first, 0), min(end, axis.source)


@helper
def _evaluate(axis: Axis, filter: int, position: int, pixel: int, first: int) -> float:
    """The weight of a source pixel in the output pixel at `position`, before normalising."""
    scale = axis.extent / axis.scaled
    distance = pixel - (axis.offset + (position + 0.5) * scale) + 0.5
    if filter <= Filter.LANCZOS:
        distance *= 1.0 / max(scale, 1.0)
    if filter in (Filter.BILINEAR, Filter.PLAIN_BILINEAR):
        return max(1.0 - abs(distance), 0.0)
    if filter == Filter.LANCZOS:
        return _sinc(distance) * _sinc(distance / 3) if -3 <= distance < 3 else 0.0
    if filter == Filter.BOX:
        return 1.0 if -0.5 < distance <= 0.5 else 0.0
    if filter == Filter.HAMMING:  # Pillow's constants are float32s.
        window: Any = np.float32(0.54) + np.float32(0.46) * math.cos(distance * math.pi)
        return (_sinc(distance) * window if distance else 1.0) if abs(distance) < 1 else 0.0
    if filter in (Filter.MKS2013, Filter.MKS2021):
        return _weigh_magic(distance, filter == Filter.MKS2013)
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
def _weigh(axis: Axis, filter: int, position: int, weights: Floats) -> tuple[int, int]:
    """Write an output pixel's normalised weights; return its first source pixel and their count."""
    low, high = _find_footprint(axis, filter, position)
    first, end = max(low, 0), min(high, axis.source)
    total = 0.0
    if filter in (Filter.BILINEAR, Filter.BICUBIC):  # The usual filters, in a loop without calls.
        scale = axis.extent / axis.scaled
        centre = axis.offset + (position + 0.5) * scale
        narrowing = 1.0 / max(scale, 1.0)
        for i in range(end - first):
            distance = (first + i - centre + 0.5) * narrowing
            is_cubic = filter == Filter.BICUBIC
            weights[i] = _weigh_cubic(distance, -0.5) if is_cubic else max(1.0 - abs(distance), 0.0)
            total += weights[i]
        low = high
    elif filter <= Filter.LANCZOS:
        low, high = first, end
    for pixel in range(low, high):
        weight = _evaluate(axis, filter, position, pixel, low)
        tap = min(pixel, end - 1) - first
        is_repeat = pixel > low and (pixel <= first or pixel >= end)
        weights[max(tap, 0)] = weight + (weights[max(tap, 0)] if is_repeat else 0.0)
        total += weight
    for i in range(end - first):
        weights[i] /= total if total else 1.0
    return first, end - first


@helper
def _fit_int16(axis: Axis, filter: int, weights: Floats) -> int:
    """Return the most fractional bits with which all weights of the axis fit an int16."""
    largest = 0.0
    for position in range(axis.scaled):
        for i in range(_weigh(axis, filter, position, weights)[1]):
            largest = max(largest, weights[i])
    bits = 0
    while bits < PILLOW_BITS and int(0.5 + largest * (2 << bits)) < 1 << 15:
        bits += 1
    return bits


@helper
def build_taps(frame: Frame, axis: Axis, filter: int, kind: int) -> tuple[int, int, int]:
    """Build the taps for the visible pixels of `axis`, in output order so that a flip is free.

    Returns the table's address, bytes per entry, and the fractional bits.
    Layout: an entry is the first source pixel and the count as int32s, then the weights. Those
    are float32s, or for each two taps four int16s: both lower halves, then both upper halves.
    """
    longest = 2 * math.ceil(_find_support(axis, filter)) + 2
    pitch = 4 * (longest + 2)
    count = axis.stop - axis.start
    weights = pointer(allocate(frame, 8 * longest), np.float64)
    table = allocate(frame, pitch * count)
    bits = _fit_int16(axis, filter, weights) if kind == Weights.INT16 else PILLOW_BITS
    for i in range(count):
        position = axis.stop - 1 - i if axis.flipped else axis.start + i
        entry = pointer(table + i * pitch, np.int32)
        entry[0], entry[1] = _weigh(axis, filter, position, weights)
        for tap in range(entry[1]):
            if kind == Weights.FLOAT:
                pointer(table + i * pitch, np.float32)[2 + tap] = weights[tap]
            else:
                weight = int(weights[tap] * (1 << bits) + math.copysign(0.5, weights[tap]))
                _write_weight(table + i * pitch, tap, weight)
        if kind != Weights.FLOAT and entry[1] % 2:
            _write_weight(table + i * pitch, entry[1], 0)
    return table, pitch, bits


@inlined
def _find_halves(entry: int, tap: int) -> Integers:
    return pointer(entry + 8 + 8 * (tap >> 1) + 2 * (tap & 1), np.int16)


@inlined
def _write_weight(entry: int, tap: int, weight: int) -> None:
    halves = _find_halves(entry, tap)
    halves[0], halves[2] = weight, weight + (1 << 15) >> 16  # The lower half is signed too.


@inlined
def read_weight(entry: int, tap: int) -> int:
    """Return a fixed-point weight from the entry at an address."""
    halves = _find_halves(entry, tap)
    return halves[0] + (halves[2] << 16)
