"""Draws the displacement field of an elastic distortion, and locates pixels by it (see `remap.py`).

The libraries draw noise for every pixel and blur it, with hundreds of taps. A wide blur keeps
little more of the noise than its mean over each small block, so only those means are drawn here,
and each gets the filter's total weight on its block. A block is a third of sigma long, or one pixel
for a narrow blur. Taking means is itself a slight blur, so they are scaled up to give the field the
library's variance.

The first and the last pixel of an axis are blocks of their own, because a blur that repeats the
edge gives them up to half of its weight.
"""

import math
from enum import IntEnum

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.noise import list_quantiles
from ffcv_bridge.compiler.kernels.colour.pixels import f32
from ffcv_bridge.compiler.kernels.geometry.remap import remap
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import GAMMA, draw_uniform, mix, probit
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.lanes import (
    ROW_LANES,
    add_weighted,
    load_lanes,
    store_lanes,
    zero_lanes,
)
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, allocate, reserve

_BLOCKS_PER_SIGMA = 3
_ROWS_PER_SIGMA = 8  # The field is computed on this many rows, and interpolated between them.
_TAIL = 3.5  # Beyond this, the table of normal values is too coarse to give the noise's peak.

Blocks = tuple[int, int, int]  # An axis's number of pixels, of pixels in a block, and of blocks.
# The address of the filter's cumulative weights, its radius, whether it reflects at the edge, and
# the address of room for a weight per block.
Blur = tuple[int, int, int, int]


class Planes(IntEnum):
    """See `ElasticDistortion.planes`."""

    SEPARATE = 0
    STACKED = 1
    SHARED = 2


@helper
def _divide(length: int, block: int) -> Blocks:
    return length, block, (length - 3) // block + 3 if length > 1 else 1


@helper
def _find_block(axis: Blocks, pixel: int) -> int:
    length, block, count = axis
    return count - 1 if pixel >= length - 1 else (max(pixel, 0) + block - 1) // block


@inlined
def _count_pixels(axis: Blocks, number: int) -> int:
    length, block, count = axis
    return min(block, length - 2 - (number - 1) * block) if 0 < number < count - 1 else 1


@inlined
def _weigh_below(blur: Blur, offset: int) -> float:
    """The total weight of the taps that are less than `offset` pixels after the filter's centre."""
    return pointer(blur[0], np.float32)[min(max(offset + blur[1], 0), 2 * blur[1] + 1)]


@helper
def _blur_rows(
    out: int, rows: int, pitch: int, count: int, axis: Blocks, at: int, blur: Blur
) -> None:
    """Write the blur at pixel `at`, of `rows` of `count` float32s. There is a row per block."""
    first, last = _find_block(axis, at - blur[1]), _find_block(axis, at + blur[1])
    weights = pointer(blur[3], np.float32)
    before = f32(0)
    for tap in range(last - first):
        end = min(1 + (first + tap) * axis[1], axis[0] - 1)
        total = _weigh_below(blur, end - at)
        if blur[2]:  # Add the taps that either edge reflects onto the pixels before `end`.
            total += f32(1) - _weigh_below(blur, 2 * axis[0] - 1 - end - at)
            total -= _weigh_below(blur, 1 - end - at)
        weights[tap] = total - before
        before = total
    weights[last - first] = f32(1) - before
    for i in range(0, count, ROW_LANES):
        sums = zero_lanes(ROW_LANES)
        for tap in range(last - first + 1):
            values = load_lanes(ROW_LANES, rows + 4 * ((first + tap) * pitch + i), f32(0))
            sums = add_weighted(sums, values, weights[tap])
        store_lanes(out + 4 * i, sums, f32(0), f32(0))


@inlined
def _find_variance(length: int, sigma: float) -> float:
    """The variance of a mean of `length` unit values, plus what the field loses by using means.

    A mean adds (length^2 - 1) / 12 to the square of the blur's width, and along one axis the
    field's variance is inversely proportional to that width.
    """
    return math.sqrt(1 + (length * length - 1) / (12 * sigma * sigma)) / length


@helper
def _draw_means(
    frame: Frame,
    out: Floats,
    x: Blocks,
    y: Blocks,
    planes: int,
    is_normal: int,
    sigma: float,
    table: Floats,
) -> float:
    """Draw the noise's mean on each block, column by column. Returns the divisor of the noise."""
    state = mix(frame.random)
    peak = 0.0
    deviation = 1.0 if is_normal else math.sqrt(1 / 3)
    for line in range(x[2] * planes):
        width = _count_pixels(x, line // planes)
        height = 0
        spread = 0.0
        for row in range(y[2]):
            if _count_pixels(y, row) != height:
                height = _count_pixels(y, row)
                variance = _find_variance(width, sigma) * _find_variance(height, sigma)
                spread = deviation * math.sqrt(variance)
            state += GAMMA
            quantile = (np.int64(mix(state) >> np.uint64(12)) + 0.5) * 2.0**-52
            if is_normal or width * height > 1:  # Any noise is normal after so wide a blur.
                value = table[int(quantile * d.NORMAL_STEPS)]
                value = probit(quantile) if abs(value) > _TAIL else value
                out[line * y[2] + row] = value * spread
                peak = max(peak, abs(value))
            else:
                out[line * y[2] + row] = 2 * quantile - 1
    others = planes * (x[0] * y[0] - x[2] * y[2])
    if others:  # The peak is that of one normal value per pixel, so draw the largest of the rest.
        tail = -math.expm1(math.log(draw_uniform(frame, 1e-16, 1.0)) / others)
        peak = max(peak, -probit(tail / 2))
    return peak if is_normal else 1.0


@kernel(
    touches_pixels=True,
    is_normal=int,
    normals=int,
    planes=int,
    cumulative=int,
    radius=int,
    reflects=int,
    block=int,
    spacing=int,
    sigma=float,
)
def draw_field(frame: Frame, settings: KernelSettings) -> None:
    """Tabulate both displacements on every `spacing`-th row.

    `frame.values` holds the amplitudes in x and y. They are divided by the noise's peak, and
    followed by the addresses of the two tables.
    """
    height, width = frame.y.size, frame.x.size
    spacing = settings.spacing
    is_stacked = settings.planes == Planes.STACKED
    x, y = _divide(width, settings.block), _divide(height * (1 + is_stacked), settings.block)
    planes = 2 if settings.planes == Planes.SEPARATE else 1
    fields = 1 if settings.planes == Planes.SHARED else 2
    count = planes * y[2]
    rows = (height - 1) // spacing + 2
    pitch = width + 16  # With a power of two, a column would fall into a few sets of the cache.
    means = allocate(frame, 4 * x[2] * count)
    blurred = allocate(frame, 4 * count * pitch)
    weights = allocate(frame, 4 * (x[2] + y[2]))
    tables = reserve(frame, BETWEEN_PASSES, 4 * fields * rows * width)

    noise = pointer(means, np.float32)
    divisor = 1.0
    if frame.quantile:  # Constant normal noise is its own peak.
        level = 2 * frame.quantile - 1
        for i in range(x[2] * count):
            noise[i] = math.copysign(1.0, level) if settings.is_normal else level
    else:
        normals = pointer(settings.normals, np.float32)
        divisor = _draw_means(
            frame, noise, x, y, planes, settings.is_normal, settings.sigma, normals
        )

    blur = settings.cumulative, settings.radius, settings.reflects, weights
    line = allocate(frame, 4 * count)
    for column in range(width):
        _blur_rows(line, means, count, count, x, column, blur)
        for i in range(count):
            pointer(blurred, np.float32)[i * pitch + column] = pointer(line, np.float32)[i]
    for field in range(fields):
        source = blurred + 4 * field * (planes - 1) * y[2] * pitch
        for row in range(rows):
            out = tables + 4 * (field * rows + row) * width
            at = row * spacing
            _blur_rows(out, source, pitch, width, y, at + field * is_stacked * height, blur)
    frame.values[0], frame.values[1] = frame.values[0] / divisor, frame.values[1] / divisor
    frame.values[2], frame.values[3] = tables, tables + 4 * (fields - 1) * rows * width


def _locate_in_field(frame: Frame, y: int, xs: int, ys: int, spacing: int) -> None:
    count = frame.x.size
    share = y % spacing / spacing
    for axis in range(2):
        out = pointer(ys if axis else xs, np.float32)
        rows = pointer(int(frame.values[2 + axis]) + 4 * (y // spacing) * count, np.float32)
        upper, lower = f32(frame.values[axis] * (1 - share)), f32(frame.values[axis] * share)
        for x in range(count):
            shift = rows[x] * upper + rows[count + x] * lower
            out[x] = (f32(y) if axis else f32(np.int32(x))) + shift


@lowers(d.ElasticDistortion)
def _lower_elastic(field: d.ElasticDistortion, pixels: PixelFormat, salt: int) -> list[Instruction]:
    sigma = field.sigma
    radius = field.radius
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2) if radius else np.ones(1)
    # A filter that is cut off early has steps at its ends, which keep the noise's detail.
    smoothness = sigma if radius > 3 * sigma else 0
    spacing = max(int(smoothness / _ROWS_PER_SIGMA), 1)
    draw = draw_field(
        salt=salt,
        is_normal=field.noise == "normal",
        normals=list_quantiles("normal"),
        planes=Planes[field.planes.upper()],
        cumulative=np.append(0, weights.cumsum() / weights.sum()).astype(np.float32),
        radius=radius,
        reflects=field.edge == "reflect",
        block=max(int(smoothness / _BLOCKS_PER_SIGMA), 1),
        spacing=spacing,
        sigma=max(smoothness, 1),
    )
    return [draw, remap(_locate_in_field, field.sampling, pixels, spacing)]
