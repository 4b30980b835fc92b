"""Kernels that render an affine warp of the image.

`frame.values` holds the new size, then the matrix from an output position to the source. A pixel's
centre is at its index plus 0.5.
"""

from enum import IntEnum
from functools import cache

import numpy as np
import torch

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32, fmax, fmin
from ffcv_bridge.compiler.kernels.geometry.crops import scale
from ffcv_bridge.compiler.kernels.geometry.sampling import (
    FAR,
    NEAREST_SETTINGS,
    SMOOTH_SETTINGS,
    Rim,
    find_settings,
    reserve_buffers,
    sample_nearest,
    sample_smoothly,
)
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Integers, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import constant, multiply_add, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.viewport import adopt


class TieBreak(IntEnum):
    """The library whose arithmetic decides a position on the boundary between two pixels."""

    PILLOW = 0  # Accumulates steps, then floors: in 16.16 fixed point if rotated, else in float64.
    TORCH = 1  # Scales to -1..1 and back in float32, and rounds half to even.
    OPENCV = 2  # Rounds half to even.


@inlined
def _clamp_position(position: float) -> float:
    """Clamp a position to fit an int32, even if the matrix is degenerate."""
    return fmin(FAR, fmax(-FAR, position))


@helper
def _quantise(value: float) -> float:
    return np.floor(value * 65536.0 + 0.5) / 65536.0


@inlined
def _read_matrix(frame: Frame) -> tuple[float, ...]:
    """Return the matrix, offset so that it takes an output pixel's index, not its centre."""
    v = frame.values
    a, b, c, d, e, f = v[2], v[3], v[4], v[5], v[6], v[7]
    return a, b, c + a * 0.5 + b * 0.5, d, e, f + d * 0.5 + e * 0.5


@helper
def _find_nearest(indices: Integers, count: int, step: float, start: float, floors: bool) -> None:
    for x in range(count):
        position = _clamp_position(step * np.int32(x) + start)
        indices[x] = np.int32(np.floor(position) if floors else np.rint(position - 0.5))


@helper
def _find_on_grid(
    indices: Integers, frame: Frame, y: int, first: int, length: int, fma: bool
) -> None:
    """Compute nearest indices as `grid_sample` does, for the matrix row at `values[first]`."""
    a, b, c = frame.values[first], frame.values[first + 1], frame.values[first + 2]
    count = frame.x.size
    height = frame.y.size
    half = f32(length / 2)
    c = f32(c + (a * count + b * height - length) / 2) / half
    a, b = f32(a) / half, f32(b) / half
    down = f32(y - (height - 1) / 2)
    for x in range(count):
        across = f32(np.int32(x)) - f32((count - 1) / 2)
        share = (multiply_add(down, b, across * a) if fma else down * b + across * a) + c
        position = multiply_add(share + f32(1), half, f32(-0.5))
        indices[x] = np.int32(np.rint(_clamp_position(position)))


@kernel(touches_pixels=True, rounding=int, fma=int, **NEAREST_SETTINGS)
def warp_nearest(frame: Frame, settings: KernelSettings) -> None:
    canvas, tables = reserve_buffers(frame, 0)
    a, b, c, d, e, f = _read_matrix(frame)
    as_pillow = settings.rounding == TieBreak.PILLOW
    if as_pillow and (b or d):
        a, b, c = _quantise(a), _quantise(b), _quantise(c)
        d, e, f = _quantise(d), _quantise(e), _quantise(f)
    columns, rows = pointer(tables[0], np.int32), pointer(tables[1], np.int32)
    count = frame.x.size
    height, width = frame.y.source, frame.x.source
    stride = count * frame.pixel_size
    for y in range(frame.y.size):
        if settings.rounding == TieBreak.TORCH:
            _find_on_grid(columns, frame, y, 2, width, settings.fma != 0)
            _find_on_grid(rows, frame, y, 5, height, settings.fma != 0)
        elif as_pillow and not (b or d):
            position = c
            for x in range(count if y == 0 else 0):
                columns[x] = np.int32(np.floor(_clamp_position(position)))
                position = position + a
            _find_nearest(rows, count, 0.0, f, True)
            f += e
        else:
            _find_nearest(columns, count, a, b * y + c, as_pillow)
            _find_nearest(rows, count, d, e * y + f, as_pillow)
        sample_nearest(frame, canvas + y * stride, tables, settings.edge, settings.fill)
    adopt(frame, canvas, stride)


@inlined
def _find_taps(table: int, count: int, line: tuple[float, float], taps: int) -> None:
    """Fill an axis's table, for the positions on a `line`: a step, and a start."""
    firsts = pointer(table, np.int32)
    fractions = pointer(table + 8 * count, np.float32)
    for x in range(count):
        position = _clamp_position(line[0] * np.int32(x) + line[1]) - 0.5
        before = np.floor(position)
        firsts[x] = np.int32(before - (taps // 2 - 1))
        fractions[x] = position - before


@helper
def _harden_rim(table: int, count: int, line: tuple[float, float], length: int) -> None:
    """Move the positions that are outside the image far from it. Those inside are consecutive."""
    step, first = line
    start, stop = 0, count
    if step:  # Skip to just short of each edge.
        low, high = _clamp_position(-first / step), _clamp_position((length - first) / step)
        start = min(max(int(fmin(low, high)) - 1, 0), count)
        stop = min(max(int(fmax(low, high)) + 2, start), count)
    elif not 0 <= first < length:
        start = count
    while start < stop and not 0 <= step * start + first < length:
        start += 1
    while start < stop and not 0 <= step * (stop - 1) + first < length:
        stop -= 1
    for x in range(start):
        pointer(table, np.int32)[x] = FAR
    for x in range(stop, count):
        pointer(table, np.int32)[x] = FAR


@kernel(touches_pixels=True, **SMOOTH_SETTINGS)
def warp_smoothly(frame: Frame, settings: KernelSettings) -> None:
    """Bilinear with 2 `taps`, bicubic with 4. For at most `PIXEL_LANES` channels."""
    taps = constant(settings.taps)
    form = settings.taps, settings.channels, settings.element
    canvas, tables = reserve_buffers(frame, taps)
    a, b, c, d, e, f = _read_matrix(frame)
    count = frame.x.size
    stride = frame.x.size * frame.pixel_size
    border = settings.rim, settings.edge, settings.fill
    for y in range(frame.y.size):
        across, down = (a, b * y + c), (d, e * y + f)
        _find_taps(tables[0], count, across, taps)
        _find_taps(tables[1], count, down, taps)
        if settings.rim == Rim.HARD:
            _harden_rim(tables[0], count, across, frame.x.source)
            _harden_rim(tables[1], count, down, frame.y.source)
        sample_smoothly(frame, canvas + y * stride, tables, border, form)
    adopt(frame, canvas, stride)


@lowers(d.Warp)
def _lower_warp(warp: d.Warp, pixels: PixelFormat, salt: int) -> list[Instruction]:
    settings = find_settings(warp, pixels)
    if warp.filter != "nearest":
        return [scale(), warp_smoothly(**settings)]
    rounding = TieBreak[warp.rounding.upper()]
    fma = rounding == TieBreak.TORCH and torch_uses_fma()
    return [scale(), warp_nearest(rounding=rounding, fma=fma, **settings)]


@cache
def torch_uses_fma() -> bool:
    """Whether the installed torch multiplies a grid by a matrix with FMA. It depends on the CPU."""
    random = np.random.default_rng(0)
    grid, matrix = (random.random(shape, np.float32) for shape in [(1, 999, 3), (1, 3, 2)])
    products = grid[0] * matrix[0, :, 0]
    result = torch.from_numpy(grid).bmm(torch.from_numpy(matrix))[0, :, 0].numpy()
    return not np.array_equal(result, products[:, 0] + products[:, 1] + products[:, 2])
