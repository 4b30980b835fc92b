"""Samples an image at any positions, one output row at a time, for warps of every kind.

The caller fills a table for each axis. It holds an int32 for each output column: the nearest source
pixel, or the filter's first. For a filter, a float32 row for each tap follows. The caller puts the
positions' fractional parts in the second of those rows. Each step takes a separate loop, so that
all but the fetching of pixels is vectorised.

`fill` is the address of a pixel, padded to a whole vector.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32, is_uint8
from ffcv_bridge.compiler.kernels.geometry.bilinear import GROUP, blend_group, count_in_group
from ffcv_bridge.compiler.kernels.geometry.render import move_to_canvas
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.arguments import Floats
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import (
    Operand,
    UInt32,
    constant,
    copy_bytes,
    emits,
    pointer,
    size_of,
)
from ffcv_bridge.compiler.kernels.vm.jit import Constant, Element, helper, inlined
from ffcv_bridge.compiler.kernels.vm.lanes import (
    PIXEL_LANES,
    ROW_LANES,
    add_weighted,
    load_lanes,
    store_lanes,
    weigh_square,
    zero_lanes,
)
from ffcv_bridge.compiler.kernels.vm.scratch import allocate, reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import Edge, fold

FAR = 1e9  # A position outside any image. Positions are clamped to it, to fit an int32.
_MAX_OFFSET = (1 << 32) - 1  # Offsets are uint32s, which take far less time than addresses.

Tables = tuple[int, int, int]  # The addresses of the two axes' tables, x first, and of a spare row.
Outside = tuple[int, int, int]  # The rim, the edge mode and the fill.
Form = tuple[int, int, object]  # `Constant` counts of taps and of channels, and the element.

# The kernel settings that `find_settings` gives values for.
NEAREST_SETTINGS: dict[str, Any] = {"edge": int, "fill": int}
SMOOTH_SETTINGS = dict(NEAREST_SETTINGS, rim=int, taps=Constant, channels=Constant, element=Element)


class Rim(IntEnum):
    """How the image's edge blends with a constant fill."""

    HARD = 0  # Pillow: no blending. The caller moves the positions outside the image `FAR` away.
    SOFT = 1  # Taps that fall outside the image sample the fill.
    MASKED = 2  # torchvision: outside taps sample black, then the result is blended with the fill.


@helper
def reserve_buffers(frame: Frame, taps: int) -> tuple[int, Tables]:
    """Reserve the canvas and the tables. The nearest filter has 0 `taps`."""
    move_to_canvas(frame)
    if frame.y.source * frame.stride > _MAX_OFFSET:
        raise MemoryError
    size = 4 * (1 + taps) * frame.x.size
    spare = allocate(frame, 4 * PIXEL_LANES * frame.x.size)
    tables = allocate(frame, size), allocate(frame, size), spare
    return reserve_canvas(frame, frame.y.size * frame.x.size * frame.pixel_size), tables


@inlined
def _is_below(index: int, end: int) -> bool:
    """`0 <= index < end`, in one comparison."""
    return np.uint32(index) < np.uint32(end)  # type: ignore[return-value]


@inlined
def _fold(position: int, length: int, edge: int) -> int:
    """`fold`, without a call or a division in the common cases."""
    if _is_below(position, length):
        return position
    if edge == Edge.CONSTANT:
        return -1
    if (edge == Edge.REFLECT) | (edge == Edge.SYMMETRIC):
        repeats = int(edge == Edge.SYMMETRIC)
        mirrored = -position - repeats if position < 0 else 2 * length - 2 + repeats - position
        if _is_below(mirrored, length):
            return mirrored
    return fold(position, length, edge)


@emits(types.uint32)
def _compute_offset(
    builder: ir.IRBuilder, row: UInt32, stride: UInt32, column: UInt32, size: UInt32
) -> Operand:
    """`row * stride + column * size` in uint32. Numba would use 64 bits, and half the lanes."""
    return builder.add(builder.mul(row, stride), builder.mul(column, size))


@helper
def _find_offsets(frame: Frame, tables: Tables, count: int, taps: int, otherwise: int) -> None:
    """Fill the spare row with each first tap's byte offset, or `otherwise` if a tap is outside."""
    columns, rows = pointer(tables[0], np.int32), pointer(tables[1], np.int32)
    offsets = pointer(tables[2], np.uint32)
    stride = frame.stride
    size = frame.pixel_size
    height, width = max(frame.y.source - taps + 1, 0), max(frame.x.source - taps + 1, 0)
    for x in range(count):
        is_inside = _is_below(rows[x], height) & _is_below(columns[x], width)
        offset = _compute_offset(rows[x], stride, columns[x], size)
        offsets[x] = offset if is_inside else np.uint32(otherwise)


@helper
def sample_nearest(frame: Frame, out: int, tables: Tables, edge: int, fill: int) -> None:
    """Write one row to the address `out`. Up to 3 bytes after it are overwritten."""
    columns, rows = pointer(tables[0], np.int32), pointer(tables[1], np.int32)
    count = frame.x.size
    size = frame.pixel_size
    height, width = frame.y.source, frame.x.source
    for x in range(count if edge != Edge.CONSTANT else 0):
        rows[x], columns[x] = _fold(rows[x], height, edge), _fold(columns[x], width, edge)
    pixels = frame.pixels
    end = (height - 1) * frame.stride + width * size
    _find_offsets(frame, tables, count, 1, end)
    offsets = pointer(tables[2], np.uint32)
    if size <= 4:
        copy_bytes(pixels + end, fill, 4)  # The source is on a canvas, which has room after it.
        for x in range(count):
            copy_bytes(out + x * size, pixels + offsets[x], 4)
    else:
        for x in range(count):
            copy_bytes(out + x * size, fill if offsets[x] == end else pixels + offsets[x], size)


@inlined
def _find_weights(table: int, count: int, taps: int, a: float) -> None:
    """Turn a table's fractions into a row of weights for each tap. `a` is the cubic's constant."""
    weights = pointer(table + 4 * count, np.float32)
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
def _is_blank(source: tuple[int, int], row: int, column: int, taps: int, border: Outside) -> bool:
    """Whether the pixel whose first tap is at `row` and `column` shows only the fill.

    `source` is the height and the width of the image.
    """
    reach = taps - 1
    is_near = _is_below(row + reach, source[0] + reach)
    is_near &= _is_below(column + reach, source[1] + reach)
    return ((border[0] == Rim.HARD) | (border[1] == Edge.CONSTANT)) & (not is_near)


@inlined
def _locate_weights(tables: Tables, count: int, x: int) -> tuple[Floats, Floats, int]:
    """Return pointers to a pixel's first weight in y and in x, and the step to the next."""
    place = 4 * (count + x)
    return pointer(tables[1] + place, np.float32), pointer(tables[0] + place, np.float32), count


@inlined
def _sum_at_rim(frame: Frame, tables: Tables, x: int, border: Outside, form: Form) -> object:
    taps = constant(form[0])
    size = constant(form[1]) * size_of(form[2])
    element = form[2]
    left, top = pointer(tables[0], np.int32)[x], pointer(tables[1], np.int32)[x]
    down, across, count = _locate_weights(tables, frame.x.size, x)
    edge = Edge.EDGE.value if border[0] == Rim.HARD else border[1]
    total = zero_lanes(PIXEL_LANES)
    cover = f32(0)
    for j in range(taps):
        row = _fold(top + j, frame.y.source, edge)
        for i in range(taps):
            column = _fold(left + i, frame.x.source, edge)
            if row >= 0 and column >= 0:
                pixel = frame.pixels + row * frame.stride + column * size
                values = load_lanes(PIXEL_LANES, pixel, element)
                weight = down[j * count] * across[i * count]
                total = add_weighted(total, values, weight)
                cover = cover + weight
    if border[0] == Rim.MASKED:
        total = add_weighted(zero_lanes(PIXEL_LANES), total, cover)
    return add_weighted(total, load_lanes(PIXEL_LANES, border[2], element), f32(1) - cover)


@inlined
def _sample_each(
    frame: Frame, out: int, tables: Tables, border: Outside, form: Form, bias: float
) -> None:
    """Sample one pixel at a time, into the spare row, and then convert that row."""
    taps = constant(form[0])
    channels = constant(form[1])
    element = form[2]
    columns, rows = pointer(tables[0], np.int32), pointer(tables[1], np.int32)
    sums = tables[2]
    count = frame.x.size
    pixels = frame.pixels
    stride = frame.stride
    source = frame.y.source, frame.x.source
    height, width = max(source[0] - taps + 1, 0), max(source[1] - taps + 1, 0)
    for x in range(count):
        if _is_below(rows[x], height) & _is_below(columns[x], width):
            corner = pixels + rows[x] * stride + columns[x] * channels * size_of(element)
            total = weigh_square(corner, stride, _locate_weights(tables, count, x), form)
        elif _is_blank(source, rows[x], columns[x], taps, border):
            total = load_lanes(PIXEL_LANES, border[2], element)
        else:
            total = _sum_at_rim(frame, tables, x, border, form)
        store_lanes(sums + 4 * channels * x, total, f32(0), bias)
    for i in range(0, count * channels, ROW_LANES):
        values = load_lanes(ROW_LANES, sums + 4 * i, f32(0))
        store_lanes(out + i * size_of(element), values, element, bias)


@inlined
def _sample_groups(
    frame: Frame, out: int, tables: Tables, border: Outside, form: Form, bias: float
) -> None:
    """Sample bilinearly in uint8, in groups. Pixels that lack a tap are then done one by one."""
    count = frame.x.size
    pixels = frame.pixels
    size = constant(form[1])
    columns, rows = pointer(tables[0], np.int32), pointer(tables[1], np.int32)
    offsets = pointer(tables[2], np.uint32)
    padded = (count + GROUP - 1) // GROUP * GROUP
    source = frame.y.source, frame.x.source
    # No other pixel starts in the last column, and it is safe to blend from there.
    outside = (source[1] - 1) * size
    stride = frame.stride if source[0] > 1 else 0
    _find_offsets(frame, tables, padded, 2, outside)
    for first in range(0, count, GROUP):
        corners = tables[2] + 4 * first
        left_over = count_in_group(corners, outside)
        if left_over < GROUP:
            fractions = tables[1] + 8 * count + 4 * first, tables[0] + 8 * count + 4 * first
            blend_group(out + first * size, (pixels, stride), corners, fractions, bias, form[1])
        else:
            for x in range(first, first + GROUP):
                copy_bytes(out + x * size, border[2], 4)
                left_over -= _is_blank(source, rows[x], columns[x], 2, border)
        if not left_over:
            continue
        for x in range(first, min(first + GROUP, count)):
            if offsets[x] == outside:
                pixel = border[2]
                if not _is_blank(source, rows[x], columns[x], 2, border):
                    pixel = tables[2] + 4 * padded  # In `out`, a vector would overwrite the next.
                    store_lanes(pixel, _sum_at_rim(frame, tables, x, border, form), form[2], bias)
                copy_bytes(out + x * size, pixel, size)


@inlined
def sample_smoothly(frame: Frame, out: int, tables: Tables, border: Outside, form: Form) -> None:
    """Write one row to the address `out`. Up to a vector after it is overwritten.

    There are 2 taps for bilinear and 4 for bicubic, and at most `PIXEL_LANES` channels.
    """
    # Pillow truncates, and its cubic is sharper. The small bias keeps a flat area from dropping.
    bias, sharpness = (f32(1e-3), f32(-1)) if border[0] == Rim.HARD else (f32(0.5), f32(-0.75))
    for table in (tables[0], tables[1]):
        _find_weights(table, frame.x.size, constant(form[0]), sharpness)
    if constant(form[0]) == 2 and is_uint8(form[2]):
        _sample_groups(frame, out, tables, border, form, bias)
    else:
        _sample_each(frame, out, tables, border, form, bias)


def find_settings(style: d.Warp | d.Sampling, pixels: PixelFormat) -> dict[str, Any]:
    """Return the settings that a kernel needs for `sample_nearest` or `sample_smoothly`."""
    settings = {
        "edge": Edge[style.border.mode.upper()],
        "fill": pixels.make_pixel(style.border.fill),
    }
    if style.filter == "nearest":
        return settings
    if pixels.channels > PIXEL_LANES:
        raise d.Declined(f"its input has {pixels.channels} channels")
    form = {"channels": pixels.channels, "element": pixels.element}
    taps = 2 if style.filter == "bilinear" else 4
    return {"rim": Rim[style.rim.upper()], **settings, "taps": taps, **form}
