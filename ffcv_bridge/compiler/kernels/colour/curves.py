"""Kernels that compute a look-up table for each channel of a uint8 image, and then apply it.

The tables differ between samples: they depend on draws, or on the image's histograms.
"""

from enum import IntEnum

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32, find_row, fmax, fmin
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers, Settings
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import constant, copy_bytes, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Constant, Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, STRIPS, reserve, reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import adopt


class Shape(IntEnum):
    POWER = 0
    BEZIER = 1
    BITS = 2


class Method(IntEnum):
    EQUALIZE = 0
    EQUALIZE_IN_STEPS = 1
    STRETCH = 2
    STRETCH_BY_RANK = 3


@helper
def _apply_tables(frame: Frame, tables: Integers) -> int:
    """Replace each value of a grey or RGB image with `tables[256 * channel + value]`."""
    width = frame.x.size
    stride = frame.x.size * frame.channels
    canvas = reserve_canvas(frame, frame.y.size * stride)
    if not canvas:
        return Status.OUT_OF_MEMORY
    for y in range(frame.y.size):
        row = find_row(frame, y, np.uint8(0))
        out = pointer(canvas + y * stride, np.uint8)
        if frame.channels == 3:
            for x in range(width):
                red, green, blue = row[3 * x], row[3 * x + 1], row[3 * x + 2]
                red, green, blue = tables[red], tables[256 + green], tables[512 + blue]
                out[3 * x], out[3 * x + 1], out[3 * x + 2] = red, green, blue
        else:
            for x in range(width):
                out[x] = tables[row[x]]
    adopt(frame, canvas, stride)
    return Status.OK


@inlined
def _to_byte(value: float) -> np.uint8:
    return np.uint8(fmin(fmax(value, 0.0), 255.0))


@inlined
def _follow(shape: int, value: int, controls: Floats, first: int) -> float:
    """The height of a curve whose controls start at `controls[first]`."""
    t = value * (1 / 255)
    if shape == Shape.POWER:
        return t ** controls[first] * 255
    if shape == Shape.BEZIER:
        inner = 3 * t * (1 - t) * ((1 - t) * controls[first] + t * controls[first + 1])
        return np.rint((inner + t**3) * 255)
    return value & (0xFF00 >> int(fmin(fmax(controls[first], 0.0), 8.0)))


@kernel(touches_pixels=True, shape=Constant, step=int)
def apply_curve(frame: Frame, settings: Settings) -> int:
    """Parameters: each channel's controls, `step` apart. With a step of 0, all share one curve."""
    tables = reserve(frame, STRIPS, 256 * frame.channels)
    if not tables:
        return Status.OUT_OF_MEMORY
    for channel in range(frame.channels):
        if channel and not settings.step:
            copy_bytes(tables + 256 * channel, tables, 256)
            continue
        table = pointer(tables + 256 * channel, np.uint8)
        first = channel * settings.step
        for value in range(256):
            table[value] = _to_byte(_follow(constant(settings.shape), value, frame.values, first))
    return _apply_tables(frame, pointer(tables, np.uint8))


@helper
def _count_ranks(frame: Frame, ranks: Integers) -> None:
    """Set `ranks[256 * channel + value]` to the number of pixels that have at most that value."""
    width = frame.x.size
    for i in range(256 * frame.channels):
        ranks[i] = 0
    for y in range(frame.y.size):
        row = find_row(frame, y, np.uint8(0))
        if frame.channels == 3:
            for x in range(width):
                for channel in range(3):
                    ranks[256 * channel + row[3 * x + channel]] += 1
        else:
            for x in range(width):
                ranks[row[x]] += 1
    for i in range(256 * frame.channels):
        ranks[i] += ranks[i - 1] if i & 255 else 0


@inlined
def _find_ends(ranks: Integers, cut: float) -> tuple[int, int]:
    """The values at which `cut` pixels have been counted from black, and from white."""
    low, high = 0, 255
    while low < 255 and ranks[low] < cut:
        low += 1
    while high > 0 and ranks[255] - ranks[high - 1] < cut:
        high -= 1
    return low, high


@inlined
def _tabulate(ranks: Integers, method: int, cutoff: float, table: Integers) -> None:
    """Write one channel's table. Rounding, in float32 where it matters, is albumentations'."""
    if method in (Method.STRETCH, Method.STRETCH_BY_RANK):
        ranks[255] = ranks[254]  # The range that albumentations gives `calcHist` excludes white.
    low, high = _find_ends(ranks, fmax(f32(ranks[255] * cutoff / 100), f32(1)))
    low += 1 if cutoff else 0
    step = ranks[max(high - 1, 0)] // 255
    if high <= low or (method == Method.EQUALIZE_IN_STEPS and not step):
        for value in range(256):
            table[value] = value
        return
    spread = f32(ranks[high] - ranks[low])
    for value in range(256):
        rank = f32(ranks[value] - ranks[low])
        if method == Method.EQUALIZE:
            table[value] = _to_byte(np.rint(rank * (f32(255) / spread)))
        elif method == Method.EQUALIZE_IN_STEPS:
            table[value] = _to_byte((ranks[value] + step // 2) // step)
        elif method == Method.STRETCH:
            table[value] = _to_byte(np.rint((value - low) * (255 / (high - low))))
        else:
            table[value] = _to_byte(np.rint(rank * f32(255) / spread))


@kernel(touches_pixels=True, method=int, cutoff=float)
def apply_histogram_curve(frame: Frame, settings: Settings) -> int:
    tables = reserve(frame, STRIPS, 256 * frame.channels)
    ranks = reserve(frame, BETWEEN_PASSES, 8 * 256 * frame.channels)
    if not (tables and ranks):
        return Status.OUT_OF_MEMORY
    _count_ranks(frame, pointer(ranks, np.int64))
    for channel in range(frame.channels):
        table = pointer(tables + 256 * channel, np.uint8)
        own = pointer(ranks + 8 * 256 * channel, np.int64)
        _tabulate(own, settings.method, settings.cutoff, table)
    return _apply_tables(frame, pointer(tables, np.uint8))


@lowers(d.Curve, GREY_OR_RGB)
def _lower_curve(curve: d.Curve, pixels: PixelFormat, salt: int) -> list[Instruction]:
    count = len(curve.controls)
    if count not in (1, pixels.channels):
        raise d.Declined(f"it has {count} curves for {pixels.channels} channels")
    step = len(curve.controls[0]) if count > 1 else 0
    return [apply_curve(shape=Shape[curve.shape.upper()], step=step)]


@lowers(d.HistogramCurve, GREY_OR_RGB)
def _lower_histogram(curve: d.HistogramCurve, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [apply_histogram_curve(method=Method[curve.method.upper()], cutoff=curve.cutoff)]
