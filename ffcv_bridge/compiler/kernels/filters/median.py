"""The median filter, for uint8. Every method here works on many bytes at once, without branches."""

from collections.abc import Sequence
from functools import partial, reduce

from llvmlite import ir
from numba.core import cgutils
from numba.core.types import Type

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import locate_row, swap_canvas
from ffcv_bridge.compiler.kernels.filters.convolution import pad_image
from ffcv_bridge.compiler.kernels.lowering import implements
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import (
    I8,
    I64,
    Int64,
    Operand,
    emits,
    load,
    splat,
    store,
)
from ffcv_bridge.compiler.kernels.vm.jit import kernel
from ffcv_bridge.compiler.kernels.vm.scratch import allocate
from ffcv_bridge.compiler.kernels.vm.viewport import Edge

_NETWORK_LANES = 32
_COUNTING_LANES = 128

# The shortest sorting networks, as pairs of positions to put in order.
_NETWORKS = {
    3: [(0, 2), (0, 1), (1, 2)],
    5: [(0, 3), (1, 4), (0, 2), (1, 3), (0, 1), (2, 4), (1, 2), (3, 4), (2, 3)],
}
_BYTES = ir.VectorType(I8, _NETWORK_LANES)


def _minimum(builder: ir.IRBuilder, first: Operand, second: Operand) -> Operand:
    return builder.select(builder.icmp_unsigned("<", first, second), first, second)


def _maximum(builder: ir.IRBuilder, first: Operand, second: Operand) -> Operand:
    return builder.select(builder.icmp_unsigned(">", first, second), first, second)


def _sort(builder: ir.IRBuilder, vectors: Sequence[Operand]) -> list[Operand]:
    """Sort each lane. LLVM drops the comparisons whose results are not used."""
    result = list(vectors)
    for low, high in _NETWORKS[len(result)]:
        pair = result[low], result[high]
        result[low], result[high] = _minimum(builder, *pair), _maximum(builder, *pair)
    return result


def _list_addresses(
    builder: ir.IRBuilder, first: Operand, step: Operand, count: int
) -> list[Operand]:
    return [builder.add(first, builder.mul(step, I64(number))) for number in range(count)]


def _load_sorted(builder: ir.IRBuilder, first: Operand, step: Operand, count: int) -> list[Operand]:
    addresses = _list_addresses(builder, first, step, count)
    return _sort(builder, [load(builder, address, _BYTES) for address in addresses])


@emits()
def _sort_columns(
    builder: ir.IRBuilder, side: Type, out: Int64, out_stride: Int64, source: Int64, stride: Int64
) -> None:
    """Sort `_NETWORK_LANES` columns of `side` bytes, where `side` is 3 or 5."""
    rows = _load_sorted(builder, source, stride, side.literal_value)
    addresses = _list_addresses(builder, out, out_stride, len(rows))
    for address, row in zip(addresses, rows, strict=True):
        store(builder, address, row)


@emits()
def _merge_columns(
    builder: ir.IRBuilder, side: Type, out: Int64, source: Int64, stride: Int64, step: Int64
) -> None:
    """Write the medians of `_NETWORK_LANES` squares whose columns, `step` bytes apart, are sorted.

    Once a square's rows are sorted too, its values rise towards one corner. The median is then on
    the diagonal that faces that corner or, for a `side` of 5, on one of the two next to it.
    """
    count = side.literal_value
    starts = _list_addresses(builder, source, stride, count)
    rows = [_load_sorted(builder, start, step, count) for start in starts]

    def list_diagonal(total: int) -> list[Operand]:
        return [row[total - y] for y, row in enumerate(rows) if 0 <= total - y < count]

    median = _sort(builder, list_diagonal(count - 1))[count // 2]
    if count == 5:
        below = reduce(partial(_maximum, builder), list_diagonal(3))
        above = reduce(partial(_minimum, builder), list_diagonal(5))
        median = _sort(builder, [below, median, above])[1]
    store(builder, out, median)


@emits()
def _count_to_medians(
    builder: ir.IRBuilder, side: Int64, out: Int64, source: Int64, stride: Int64, step: Int64
) -> None:
    """Write the medians of `_COUNTING_LANES` squares of bytes, whose columns are `step` apart.

    This is a binary search for the largest value that over half of a square's values reach. Counts
    are bytes too, which is enough for a `side` of up to 21.
    """
    vector = ir.VectorType(I8, _COUNTING_LANES)

    def spread(value: Operand) -> Operand:
        return splat(builder, builder.trunc(value, I8), _COUNTING_LANES)

    majority = spread(builder.add(builder.lshr(builder.mul(side, side), I64(1)), I64(1)))
    median = cgutils.alloca_once_value(builder, vector(None))
    with cgutils.for_range(builder, I64(8)) as bits:
        guess = builder.or_(builder.load(median), spread(builder.lshr(I64(128), bits.index)))
        count = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, side) as rows:
            row = builder.add(source, builder.mul(rows.index, stride))
            with cgutils.for_range(builder, side) as columns:
                values = load(builder, builder.add(row, builder.mul(columns.index, step)), vector)
                reaches = builder.zext(builder.icmp_unsigned(">=", values, guess), vector)
                builder.store(builder.add(builder.load(count), reaches), count)
            builder.store(_minimum(builder, builder.load(count), majority), count)
        is_reached = builder.icmp_unsigned("==", builder.load(count), majority)
        builder.store(builder.select(is_reached, guess, builder.load(median)), median)
    store(builder, out, builder.load(median))


@implements(d.Median)
@kernel(touches_pixels=True)
def filter_median(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the square's side, which is odd.

    Sides of 3 and 5 use sorting networks. Each column is sorted once, for all squares that hold it.
    """
    side = int(frame.values[0])
    channels = frame.channels
    length = frame.x.size * channels
    source, canvas = swap_canvas(frame)
    padded, stride = pad_image(frame, source, side // 2, Edge.EDGE.value)
    sorted_stride = (stride // _NETWORK_LANES + 1) * _NETWORK_LANES
    columns = allocate(frame, 5 * sorted_stride)
    for y in range(frame.y.size):
        row = padded + y * stride
        out = locate_row(canvas, y)
        if side == 3:
            for i in range(0, stride, _NETWORK_LANES):
                _sort_columns(3, columns + i, sorted_stride, row + i, stride)
            for i in range(0, length, _NETWORK_LANES):
                _merge_columns(3, out + i, columns + i, sorted_stride, channels)
        elif side == 5:
            for i in range(0, stride, _NETWORK_LANES):
                _sort_columns(5, columns + i, sorted_stride, row + i, stride)
            for i in range(0, length, _NETWORK_LANES):
                _merge_columns(5, out + i, columns + i, sorted_stride, channels)
        else:
            for i in range(0, length, _COUNTING_LANES):
                _count_to_medians(side, out + i, row + i, stride, channels)
