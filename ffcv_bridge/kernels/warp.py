"""Kernels that render a view through an affine map.

The frame's values, after the new size, are the map from an output position to the source. A pixel's
centre is at its index plus a half. `fill` is the address of a pixel, with room for a vector.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from ffcv_bridge.kernels.frame import Status
from ffcv_bridge.kernels.intrinsics import copy_bytes, size_of
from ffcv_bridge.kernels.jit import Element, helper, inlined, kernel
from ffcv_bridge.kernels.lanes import LANES, add_weighted, load_lanes, store_lanes, zero_lanes
from ffcv_bridge.kernels.pixels import single
from ffcv_bridge.kernels.render import own_source
from ffcv_bridge.kernels.scratch import reserve_canvas
from ffcv_bridge.kernels.view import Edge, adopt, fold

_FAR = 1e9


class Rim(IntEnum):
    """How the image meets a constant fill."""

    HARD = 0  # Pillow: a pixel whose centre is inside sees only the image.
    SOFT = 1  # Taps that fall outside see the fill.
    MASKED = 2  # torchvision: they see black, and the result is then blended with the fill.


@inlined
def _tame(position: float) -> float:
    """Keep a position within the integers, even if the map is degenerate."""
    return position if -_FAR < position < _FAR else -_FAR


@helper
def _quantise(value: float) -> float:
    return np.floor(value * 65536.0 + 0.5) / 65536.0


@inlined
def _read_map(frame: Any) -> Any:
    """The map, from the index of an output pixel."""
    v = frame.values
    a, b, c, d, e, f = v[2], v[3], v[4], v[5], v[6], v[7]
    return a, b, c + a * 0.5 + b * 0.5, d, e, f + d * 0.5 + e * 0.5


@kernel(touches_pixels=True, as_pillow=int, edge=int, fill=int)
def warp_nearest(frame: Any, settings: Any) -> int:
    """Rounding: Pillow floors, in 16.16 fixed point if it turns. Others round half to even."""
    size, width, stride = frame.pixel_size, frame.x.size, frame.x.size * frame.pixel_size
    canvas = reserve_canvas(frame, frame.y.size * stride) if own_source(frame) else 0
    if not canvas:
        return Status.OUT_OF_MEMORY
    a, b, c, d, e, f = _read_map(frame)
    if settings.as_pillow and (b or d):
        a, b, c = _quantise(a), _quantise(b), _quantise(c)
        d, e, f = _quantise(d), _quantise(e), _quantise(f)
    pixels, source_stride, rows, columns = (
        frame.pixels,
        frame.stride,
        frame.y.source,
        frame.x.source,
    )
    as_pillow, edge, fill = settings.as_pillow, settings.edge, settings.fill
    for y in range(frame.y.size):
        u_start, v_start = b * y + c, e * y + f
        for x in range(width):
            u, v = _tame(a * x + u_start), _tame(d * x + v_start)
            if as_pillow:
                column, row = int(np.floor(u)), int(np.floor(v))
            else:
                column, row = int(np.rint(u - 0.5)), int(np.rint(v - 0.5))
            is_inside = 0 <= column < columns and 0 <= row < rows
            if not is_inside and edge != Edge.CONSTANT:
                column, row, is_inside = fold(column, columns, edge), fold(row, rows, edge), True
            source = pixels + row * source_stride + column * size if is_inside else fill
            to = canvas + y * stride + x * size
            copy_bytes(to, source, 4)
            for byte in range(4, size, 4):
                copy_bytes(to + byte, source + byte, 4)
    adopt(frame, canvas, stride)
    return Status.OK


@inlined
def _weigh_taps(t: float, taps: int, a: float) -> tuple[float, float, float, float]:
    """Weights for a position `t` past the pixel before it: two linear ones, or four cubic."""
    rest = single(1) - t
    if taps == 2:
        return rest, t, single(0), single(0)
    first, last = a * t * rest * rest, a * t * t * rest
    second = ((a + single(2)) * t - (a + single(3))) * t * t + single(1)
    return first, second, single(1) - first - second - last, last


@inlined
def _sum_inside(corner: int, image: Any, taps: int, across: Any, down: Any, element: Any) -> Any:
    _, stride, size, _, _ = image
    total = zero_lanes()
    for j in range(taps):
        line = zero_lanes()
        for i in range(taps):
            line = add_weighted(
                line, load_lanes(corner + j * stride + i * size, element), across[i]
            )
        total = add_weighted(total, line, down[j])
    return total


@helper
def _sum_at_rim(image: Any, corner: Any, taps: int, weights: Any, border: Any, element: Any) -> Any:
    pixels, stride, size, rows, columns = image
    rim, edge, fill = border
    total, cover = zero_lanes(), single(0)
    for j in range(taps):
        row = fold(corner[0] + j, rows, edge)
        for i in range(taps if row >= 0 else 0):
            column, weight = fold(corner[1] + i, columns, edge), weights[0][j] * weights[1][i]
            if column >= 0:
                values = load_lanes(pixels + row * stride + column * size, element)
                total, cover = add_weighted(total, values, weight), cover + weight
    if rim == Rim.MASKED:
        total = add_weighted(zero_lanes(), total, cover)
    return add_weighted(total, load_lanes(fill, element), single(1) - cover)


@inlined
def _warp(frame: Any, canvas: int, taps: int, sharpness: float, border: Any, element: Any) -> None:
    a, b, c, d, e, f = _read_map(frame)
    size, width, rows, columns = frame.pixel_size, frame.x.size, frame.y.source, frame.x.source
    pixels, stride, (rim, edge, fill) = frame.pixels, frame.stride, border
    # Pillow truncates. The nudge keeps a flat area from falling a level.
    bias = single(1e-3 if rim == Rim.HARD else 0.5)
    margin = 0.0 if rim == Rim.HARD else (taps - 1) / 2 if edge == Edge.CONSTANT else np.inf
    edge = Edge.EDGE.value if rim == Rim.HARD else edge
    for y in range(frame.y.size):
        u_start, v_start = b * y + c, e * y + f
        for x in range(width):
            u, v = _tame(a * x + u_start), _tame(d * x + v_start)
            left, top = np.floor(u - 0.5), np.floor(v - 0.5)
            across = _weigh_taps(single(u - 0.5 - left), taps, sharpness)
            down = _weigh_taps(single(v - 0.5 - top), taps, sharpness)
            row, column = int(top) + 1 - taps // 2, int(left) + 1 - taps // 2
            is_inside = 0 <= row <= rows - taps and 0 <= column <= columns - taps
            for byte in range(0, size, LANES * size_of(element)):
                image = pixels + byte, stride, size, rows, columns
                if is_inside:
                    corner = pixels + byte + row * stride + column * size
                    total = _sum_inside(corner, image, taps, across, down, element)
                elif -margin <= u < columns + margin and -margin <= v < rows + margin:
                    outside = rim, edge, fill + byte
                    total = _sum_at_rim(
                        image, (row, column), taps, (down, across), outside, element
                    )
                else:
                    total = load_lanes(fill + byte, element)
                store_lanes(canvas + (y * width + x) * size + byte, total, element, bias)


@inlined
def _render(frame: Any, taps: int, sharpness: float, border: Any, element: Any) -> int:
    stride = frame.x.size * frame.pixel_size
    canvas = reserve_canvas(frame, frame.y.size * stride) if own_source(frame) else 0
    if not canvas:
        return Status.OUT_OF_MEMORY
    _warp(frame, canvas, taps, single(sharpness), border, element)
    adopt(frame, canvas, stride)
    return Status.OK


@kernel(touches_pixels=True, rim=int, edge=int, fill=int, element=Element)
def warp_bilinear(frame: Any, settings: Any) -> int:
    return _render(frame, 2, 0.0, (settings.rim, settings.edge, settings.fill), settings.element)


@kernel(touches_pixels=True, rim=int, edge=int, fill=int, element=Element)
def warp_bicubic(frame: Any, settings: Any) -> int:
    """The cubic has a = -1 in Pillow, and -0.75 elsewhere."""
    border = settings.rim, settings.edge, settings.fill
    return _render(frame, 4, -1.0 if settings.rim == Rim.HARD else -0.75, border, settings.element)
