"""Kernels that compute a look-up table for each channel of a uint8 image, for `apply_table`.

The tables differ between samples: they depend on draws, or on the image's histograms. They are left
in the `BETWEEN_PASSES` slot.
"""

from enum import IntEnum

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32, find_row, fmax, fmin, swap_canvas
from ffcv_bridge.compiler.kernels.colour.store import apply_computed_table, apply_table
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import constant, copy_bytes, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Constant, Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, allocate, reserve


class Shape(IntEnum):
    POWER = 0
    BEZIER = 1
    BITS = 2


class Method(IntEnum):
    EQUALIZE = 0
    EQUALIZE_IN_STEPS = 1
    STRETCH = 2
    STRETCH_BY_RANK = 3
    EQUALIZE_AS_PILLOW = 4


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
def tabulate_curve(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: each channel's controls, `step` apart. With a step of 0, all share one curve."""
    tables = reserve(frame, BETWEEN_PASSES, 256 * frame.channels)
    for channel in range(frame.channels):
        if channel and not settings.step:
            copy_bytes(tables + 256 * channel, tables, 256)
            continue
        table = pointer(tables + 256 * channel, np.uint8)
        first = channel * settings.step
        for value in range(256):
            table[value] = _to_byte(_follow(constant(settings.shape), value, frame.values, first))


@helper
def _count_ranks(frame: Frame, ranks: Integers) -> None:
    """Set `ranks[256 * channel + value]` to the number of pixels that have at most that value."""
    width = frame.x.size
    for i in range(256 * frame.channels):
        ranks[i] = 0
    for y in range(frame.y.size):
        row = find_row((frame.pixels, frame.stride), y, np.uint8(0))
        if frame.channels == 3:  # Alternate channels, as neighbours share bins, which stalls.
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
    """Write one channel's table. Rounding, in float32 where it matters, is the library's."""
    if method in (Method.STRETCH, Method.STRETCH_BY_RANK):
        ranks[255] = ranks[254]  # The range that albumentations gives `calcHist` excludes white.
    low, high = _find_ends(ranks, fmax(f32(ranks[255] * cutoff / 100), f32(1)))
    low += 1 if cutoff else 0
    step = ranks[max(high - 1, 0)] // 255
    has_steps = method in (Method.EQUALIZE_IN_STEPS, Method.EQUALIZE_AS_PILLOW)
    if high <= low or (has_steps and not step):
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
        elif method == Method.EQUALIZE_AS_PILLOW:
            table[value] = _to_byte((ranks[value - 1] + step // 2) // step) if value else 0
        elif method == Method.STRETCH:
            table[value] = _to_byte(np.rint((value - low) * (255 / (high - low))))
        else:
            table[value] = _to_byte(np.rint(rank * f32(255) / spread))


@kernel(touches_pixels=True, method=Constant, cutoff=float)
def tabulate_histograms(frame: Frame, settings: KernelSettings) -> None:
    tables = reserve(frame, BETWEEN_PASSES, 256 * frame.channels)
    ranks = allocate(frame, 8 * 256 * frame.channels)
    _count_ranks(frame, pointer(ranks, np.int64))
    for channel in range(frame.channels):
        table = pointer(tables + 256 * channel, np.uint8)
        own = pointer(ranks + 8 * 256 * channel, np.int64)
        _tabulate(own, constant(settings.method), settings.cutoff, table)


@lowers(d.Curve, GREY_OR_RGB)
def _lower_curve(curve: d.Curve, pixels: PixelFormat, salt: int) -> list[Instruction]:
    count = len(curve.controls)
    if count not in (1, pixels.channels):
        raise d.Declined(f"it has {count} curves for {pixels.channels} channels")
    step = len(curve.controls[0]) if count > 1 else 0
    return [tabulate_curve(shape=Shape[curve.shape.upper()], step=step), apply_computed_table()]


@lowers(d.HistogramCurve, GREY_OR_RGB)
def _lower_histogram(curve: d.HistogramCurve, pixels: PixelFormat, salt: int) -> list[Instruction]:
    method = Method[curve.method.upper()]
    return [tabulate_histograms(method=method, cutoff=curve.cutoff), apply_computed_table()]


@kernel(touches_pixels=True)
def convert_to_bins(frame: Frame, settings: KernelSettings) -> None:
    """Convert floats to uint8. Those outside 0..1 wrap around, as they do in torchvision."""
    length = frame.x.size * frame.channels
    frame.pixel_size = frame.channels
    source, canvas = swap_canvas(frame)
    for y in range(frame.y.size):
        row = find_row(source, y, f32(0))
        out = find_row(canvas, y, np.uint8(0))
        for i in range(length):
            out[i] = np.int32(fmin(f32(1e9), fmax(f32(-1e9), row[i] * f32(255.999))))


@lowers(d.Equalize, GREY_OR_RGB)
def _lower_equalize(_: d.Equalize, pixels: PixelFormat, salt: int) -> list[Instruction]:
    code = [tabulate_histograms(method=Method.EQUALIZE_AS_PILLOW, cutoff=0), apply_computed_table()]
    if pixels.element is np.uint8:
        return code
    floats = np.tile(np.arange(256, dtype=f32) * f32(1 / 255), pixels.channels)
    return [convert_to_bins(), *code, apply_table(table=floats, element="u4")]
