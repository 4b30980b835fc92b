"""Kernels that render an affine warp of the image.

`frame.values` holds the new size, then the matrix from an output position to the source. A pixel's
centre is at its index plus 0.5. `fill` is the address of a pixel, padded to a whole vector. Each
row takes separate loops, so that all but the one that fetches the pixels are vectorised.
"""

from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.kernels.colour.pixels import f32, fmax, fmin
from ffcv_bridge.kernels.geometry.crops import scale
from ffcv_bridge.kernels.geometry.render import move_to_canvas
from ffcv_bridge.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.kernels.vm.frame import Status
from ffcv_bridge.kernels.vm.intrinsics import constant, copy_bytes, multiply_add, pointer, size_of
from ffcv_bridge.kernels.vm.jit import Constant, Element, Instruction, helper, inlined, kernel
from ffcv_bridge.kernels.vm.lanes import (
    PIXEL_LANES,
    ROW_LANES,
    add_weighted,
    load_lanes,
    store_lanes,
    weigh_square,
    zero_lanes,
)
from ffcv_bridge.kernels.vm.scratch import STRIPS, TAPS_X, TAPS_Y, reserve, reserve_canvas
from ffcv_bridge.kernels.vm.viewport import Edge, adopt, fold

_MAX_POSITION = 1e9


class Rim(IntEnum):
    """How the image's edge blends with a constant fill."""

    HARD = 0  # Pillow: a pixel whose centre is inside the image samples only the image.
    SOFT = 1  # Taps that fall outside the image sample the fill.
    MASKED = 2  # torchvision: outside taps sample black, then the result is blended with the fill.


class Rounding(IntEnum):
    """The library whose arithmetic decides a position on the boundary between two pixels."""

    PILLOW = 0  # Accumulates steps, then floors: in 16.16 fixed point if rotated, else in float64.
    TORCH = 1  # Scales to -1..1 and back in float32, and rounds half to even.
    OPENCV = 2  # Rounds half to even.


@inlined
def _clamp_position(position: float) -> float:
    """Clamp a position to fit an int32, even if the matrix is degenerate."""
    return fmin(_MAX_POSITION, fmax(-_MAX_POSITION, position))


@helper
def _quantise(value: float) -> float:
    return np.floor(value * 65536.0 + 0.5) / 65536.0


@inlined
def _read_matrix(frame: Any) -> Any:
    """Return the matrix, offset so that it takes an output pixel's index, not its centre."""
    v = frame.values
    a, b, c, d, e, f = v[2], v[3], v[4], v[5], v[6], v[7]
    return a, b, c + a * 0.5 + b * 0.5, d, e, f + d * 0.5 + e * 0.5


@helper
def _reserve_buffers(frame: Any, words: int) -> tuple[int, int, int]:
    """Reserve the canvas (0 on failure), and for each axis `words` 32-bit words per column."""
    size = 4 * words * frame.x.size
    across, down = reserve(frame, TAPS_X, size), reserve(frame, TAPS_Y, size)
    if not (across and down and move_to_canvas(frame)):
        return 0, 0, 0
    return reserve_canvas(frame, frame.y.size * frame.x.size * frame.pixel_size), across, down


@helper
def _find_nearest(indices: Any, count: int, step: float, start: float, floors: bool) -> None:
    for x in range(count):
        position = _clamp_position(step * np.int32(x) + start)
        indices[x] = np.int32(np.floor(position) if floors else np.rint(position - 0.5))


@helper
def _find_on_grid(indices: Any, frame: Any, y: int, first: int, length: int, fma: bool) -> None:
    """Compute nearest indices as `grid_sample` does, for the matrix row at `values[first]`."""
    a, b, c = frame.values[first], frame.values[first + 1], frame.values[first + 2]
    count, height, half = frame.x.size, frame.y.size, f32(length / 2)
    c = f32(c + (a * count + b * height - length) / 2) / half
    a, b, down = f32(a) / half, f32(b) / half, f32(y - (height - 1) / 2)
    for x in range(count):
        across = f32(np.int32(x)) - f32((count - 1) / 2)
        share = (multiply_add(down, b, across * a) if fma else down * b + across * a) + c
        position = multiply_add(share + f32(1), half, f32(-0.5))
        indices[x] = np.int32(np.rint(_clamp_position(position)))


@inlined
def _is_below(index: int, end: int) -> bool:
    """`0 <= index < end`, in one comparison."""
    return np.uint64(np.int64(index)) < np.uint64(end)  # type: ignore[return-value]


@kernel(touches_pixels=True, rounding=int, fma=int, edge=int, fill=int)
def warp_nearest(frame: Any, settings: Any) -> int:
    canvas, across, down = _reserve_buffers(frame, 1)
    if not canvas:
        return Status.OUT_OF_MEMORY
    a, b, c, d, e, f = _read_matrix(frame)
    as_pillow = settings.rounding == Rounding.PILLOW
    if as_pillow and (b or d):
        a, b, c = _quantise(a), _quantise(b), _quantise(c)
        d, e, f = _quantise(d), _quantise(e), _quantise(f)
    columns, rows, count = pointer(across, np.int32), pointer(down, np.int32), frame.x.size
    pixels, stride, size = frame.pixels, frame.stride, frame.pixel_size
    height, width, edge, fill = frame.y.source, frame.x.source, settings.edge, settings.fill
    for y in range(frame.y.size):
        if settings.rounding == Rounding.TORCH:
            _find_on_grid(columns, frame, y, 2, width, settings.fma != 0)
            _find_on_grid(rows, frame, y, 5, height, settings.fma != 0)
        elif as_pillow and not (b or d):
            position = c
            for x in range(count if y == 0 else 0):
                columns[x], position = np.int32(np.floor(_clamp_position(position))), position + a
            _find_nearest(rows, count, 0.0, f, True)
            f += e
        else:
            _find_nearest(columns, count, a, b * y + c, as_pillow)
            _find_nearest(rows, count, d, e * y + f, as_pillow)
        for x in range(count if edge != Edge.CONSTANT else 0):
            rows[x], columns[x] = fold(rows[x], height, edge), fold(columns[x], width, edge)
        for x in range(count):
            is_inside = _is_below(rows[x], height) & _is_below(columns[x], width)
            source = pixels + rows[x] * stride + columns[x] * size if is_inside else fill
            to = canvas + (y * count + x) * size
            if size <= 4:
                copy_bytes(to, source, 4)
            else:
                copy_bytes(to, source, size)
    adopt(frame, canvas, count * size)
    return Status.OK


@inlined
def _find_taps(table: int, count: int, step: float, start: float, taps: int, a: float) -> None:
    """Write each column's first source pixel, and then for each tap a row of weights."""
    firsts, weights = pointer(table, np.int32), pointer(table + 4 * count, np.float32)
    for x in range(count):
        position = _clamp_position(step * np.int32(x) + start) - 0.5
        before = np.floor(position)
        firsts[x], weights[count + x] = np.int32(before - (taps // 2 - 1)), position - before
    for x in range(count):
        t = weights[count + x]
        rest = f32(1) - t
        if taps == 2:
            weights[x] = rest
        else:
            first, last = a * t * rest * rest, a * t * t * rest
            second = ((a + f32(2)) * t - (a + f32(3))) * t * t + f32(1)
            weights[x], weights[count + x] = first, second
            weights[2 * count + x], weights[3 * count + x] = f32(1) - first - second - last, last


@inlined
def _sum_at_rim(image: Any, corner: Any, taps: int, weights: Any, border: Any, element: Any) -> Any:
    (pixels, stride, size, height, width), (down, across, count) = image, weights
    rim, edge, fill = border
    total, cover = zero_lanes(PIXEL_LANES), f32(0)
    for j in range(taps):
        row = fold(corner[0] + j, height, edge)
        for i in range(taps if row >= 0 else 0):
            column, weight = fold(corner[1] + i, width, edge), down[j * count] * across[i * count]
            if column >= 0:
                values = load_lanes(PIXEL_LANES, pixels + row * stride + column * size, element)
                total, cover = add_weighted(total, values, weight), cover + weight
    if rim == Rim.MASKED:
        total = add_weighted(zero_lanes(PIXEL_LANES), total, cover)
    return add_weighted(total, load_lanes(PIXEL_LANES, fill, element), f32(1) - cover)


@kernel(
    touches_pixels=True,
    rim=int,
    edge=int,
    fill=int,
    taps=Constant,
    channels=Constant,
    element=Element,
)
def warp_smoothly(frame: Any, settings: Any) -> int:
    """Bilinear with 2 `taps`, bicubic with 4. For at most `PIXEL_LANES` channels."""
    taps, element = constant(settings.taps), settings.element
    rim, edge, fill = settings.rim, settings.edge, settings.fill
    sharpness = -1.0 if rim == Rim.HARD else -0.75  # The cubic's `a`, in Pillow and elsewhere.
    canvas, across, down = _reserve_buffers(frame, 1 + taps)
    channels = constant(settings.channels)
    sums = reserve(frame, STRIPS, 4 * channels * frame.x.size)
    if not (canvas and sums):
        return Status.OUT_OF_MEMORY
    a, b, c, d, e, f = _read_matrix(frame)
    columns, rows, count = pointer(across, np.int32), pointer(down, np.int32), frame.x.size
    size = channels * size_of(element)
    image = frame.pixels, frame.stride, size, frame.y.source, frame.x.source
    (pixels, stride, _, height, width), form = image, (settings.taps, settings.channels, element)
    inner_height, inner_width = max(height - taps + 1, 0), max(width - taps + 1, 0)
    # Pillow truncates. The small bias keeps a flat area from dropping by one.
    bias = f32(1e-3 if rim == Rim.HARD else 0.5)
    margin = 0.0 if rim == Rim.HARD else (taps - 1) / 2 if edge == Edge.CONSTANT else np.inf
    border = rim, Edge.EDGE.value if rim == Rim.HARD else edge, fill
    for y in range(frame.y.size):
        u, v = b * y + c, e * y + f
        _find_taps(across, count, a, u, taps, f32(sharpness))
        _find_taps(down, count, d, v, taps, f32(sharpness))
        for x in range(count):
            row, column, place = rows[x], columns[x], 4 * (count + x)
            weights = pointer(down + place, np.float32), pointer(across + place, np.float32), count
            if _is_below(row, inner_height) & _is_below(column, inner_width):
                total = weigh_square(pixels + row * stride + column * size, stride, weights, form)
            elif -margin <= a * x + u < width + margin and -margin <= d * x + v < height + margin:
                total = _sum_at_rim(image, (row, column), taps, weights, border, element)
            else:
                total = load_lanes(PIXEL_LANES, fill, element)
            store_lanes(sums + 4 * channels * x, total, f32(0), bias)
        for i in range(0, count * channels, ROW_LANES):
            to = canvas + y * count * size + i * size_of(element)
            store_lanes(to, load_lanes(ROW_LANES, sums + 4 * i, f32(0)), element, bias)
    adopt(frame, canvas, count * size)
    return Status.OK


@lowers(d.Warp)
def _lower_warp(warp: d.Warp, pixels: PixelFormat, salt: int) -> list[Instruction]:
    edge, fill = Edge[warp.border.mode.upper()], pixels.make_pixel(warp.border.fill)
    if warp.filter == "nearest":
        rounding = Rounding[warp.rounding.upper()]
        fma = rounding == Rounding.TORCH and _torch_uses_fma()
        return [scale(), warp_nearest(rounding=rounding, fma=fma, edge=edge, fill=fill)]
    if pixels.channels > PIXEL_LANES:
        raise d.Declined(f"its input has {pixels.channels} channels")
    form = {"channels": pixels.channels, "element": pixels.element}
    taps, rim = 2 if warp.filter == "bilinear" else 4, Rim[warp.rim.upper()]
    return [scale(), warp_smoothly(rim=rim, edge=edge, fill=fill, taps=taps, **form)]


@cache
def _torch_uses_fma() -> bool:
    """Whether the installed torch multiplies a grid by a matrix with FMA. It depends on the CPU."""
    random = np.random.default_rng(0)
    grid, matrix = (random.random(shape, np.float32) for shape in [(1, 999, 3), (1, 3, 2)])
    products = grid[0] * matrix[0, :, 0]
    result = torch.from_numpy(grid).bmm(torch.from_numpy(matrix))[0, :, 0].numpy()
    return not np.array_equal(result, products[:, 0] + products[:, 1] + products[:, 2])
