"""SIMD intrinsics for the filters: rounding, and medians of bytes.

Loads and stores move all lanes, however few are needed. Scratch buffers are padded for that.
"""

from collections.abc import Sequence
from functools import partial, reduce

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.types import Type

from ffcv_bridge.compiler.kernels.vm.intrinsics import (
    Operand,
    Overload,
    emit,
    intrinsic,
    literal_intrinsic,
    point,
    splat,
)

NETWORK_LANES = 32
COUNTING_LANES = 128

# The shortest sorting networks, as pairs of positions to put in order.
_NETWORKS = {
    3: [(0, 2), (0, 1), (1, 2)],
    5: [(0, 3), (1, 4), (0, 2), (1, 3), (0, 1), (2, 4), (1, 2), (3, 4), (2, 3)],
}
_I8, _I64 = ir.IntType(8), ir.IntType(64)
_BYTES = ir.VectorType(_I8, NETWORK_LANES)


@intrinsic
def round_lanes(typing_context: object, lanes: Type) -> Overload:
    """Round float32 lanes, half to even."""

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> Operand:
        shape = ir.FunctionType(lanes.floats, [lanes.floats])
        name = f"llvm.rint.v{lanes.count}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), arguments)

    return lanes(lanes), emit(generate)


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


def _advance(builder: ir.IRBuilder, address: Operand, step: Operand, count: int) -> Operand:
    return builder.add(address, builder.mul(step, _I64(count)))


def _load(builder: ir.IRBuilder, address: Operand, step: Operand, count: int) -> list[Operand]:
    addresses = (_advance(builder, address, step, number) for number in range(count))
    return [builder.load(point(builder, start, _BYTES), align=1) for start in addresses]


@literal_intrinsic
def sort_columns(
    typing_context: object,
    side: Type,
    out: Type,
    out_stride: Type,
    source: Type,
    source_stride: Type,
) -> Overload | None:
    """Sort `NETWORK_LANES` columns of `side` bytes, where `side` is 3 or 5."""
    if not isinstance(side, types.IntegerLiteral):
        return None

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        _, out, out_stride, source, source_stride = arguments
        rows = _load(builder, source, source_stride, side.literal_value)
        for rank, row in enumerate(_sort(builder, rows)):
            address = _advance(builder, out, out_stride, rank)
            builder.store(row, point(builder, address, _BYTES), align=1)

    return types.void(side, *[types.int64] * 4), emit(generate)


@literal_intrinsic
def merge_columns(
    typing_context: object, side: Type, out: Type, source: Type, stride: Type, step: Type
) -> Overload | None:
    """Write the medians of `NETWORK_LANES` squares whose columns, `step` bytes apart, are sorted.

    Once a square's rows are sorted too, its values rise towards one corner. The median is then on
    the diagonal that faces that corner or, for a `side` of 5, on one of the two next to it.
    """
    if not isinstance(side, types.IntegerLiteral):
        return None
    count = side.literal_value

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        _, out, source, stride, step = arguments
        starts = (_advance(builder, source, stride, rank) for rank in range(count))
        rows = [_sort(builder, _load(builder, start, step, count)) for start in starts]

        def list_diagonal(total: int) -> list[Operand]:
            return [row[total - y] for y, row in enumerate(rows) if 0 <= total - y < count]

        median = _sort(builder, list_diagonal(count - 1))[count // 2]
        if count == 5:
            below = reduce(partial(_maximum, builder), list_diagonal(3))
            above = reduce(partial(_minimum, builder), list_diagonal(5))
            median = _sort(builder, [below, median, above])[1]
        builder.store(median, point(builder, out, _BYTES), align=1)

    return types.void(side, *[types.int64] * 4), emit(generate)


@intrinsic
def count_to_medians(
    typing_context: object, side: Type, out: Type, source: Type, stride: Type, step: Type
) -> Overload:
    """Write the medians of `COUNTING_LANES` squares of bytes, whose columns are `step` apart.

    This is a binary search for the largest value that over half of a square's values reach. Counts
    are bytes too, which is enough for a `side` of up to 21.
    """
    vector = ir.VectorType(_I8, COUNTING_LANES)

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        side, out, source, stride, step = arguments

        def spread(value: Operand) -> Operand:
            return splat(builder, builder.trunc(value, _I8), COUNTING_LANES)

        majority = spread(builder.add(builder.lshr(builder.mul(side, side), _I64(1)), _I64(1)))
        median = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, _I64(8)) as bits:
            guess = builder.or_(builder.load(median), spread(builder.lshr(_I64(128), bits.index)))
            count = cgutils.alloca_once_value(builder, vector(None))
            with cgutils.for_range(builder, side) as rows:
                row = builder.add(source, builder.mul(rows.index, stride))
                with cgutils.for_range(builder, side) as columns:
                    address = builder.add(row, builder.mul(columns.index, step))
                    values = builder.load(point(builder, address, vector), align=1)
                    reaches = builder.zext(builder.icmp_unsigned(">=", values, guess), vector)
                    builder.store(builder.add(builder.load(count), reaches), count)
                builder.store(_minimum(builder, builder.load(count), majority), count)
            is_reached = builder.icmp_unsigned("==", builder.load(count), majority)
            builder.store(builder.select(is_reached, guess, builder.load(median)), median)
        builder.store(builder.load(median), point(builder, out, vector), align=1)

    return types.void(*[types.int64] * 5), emit(generate)
