"""SIMD vectors for sums that should stay in registers.

Loads and stores move all lanes, however few are needed. Scratch buffers are padded for that.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import default_manager, models
from numba.core.types import Type

from ffcv_bridge.compiler.kernels.vm.intrinsics import (
    Operand,
    Overload,
    emit,
    intrinsic,
    literal_intrinsic,
    point,
    read_constant,
    saturate,
    shuffle,
    splat,
)

PIXEL_LANES = 4
ROW_LANES = 32


class _Lanes(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"Lanes{count}")
        self.count = count
        self.floats = ir.VectorType(ir.FloatType(), count)

    def of_integers(self, bits: int) -> ir.VectorType:
        return ir.VectorType(ir.IntType(bits), self.count)


default_manager.register(
    _Lanes, lambda manager, kind: models.PrimitiveModel(manager, kind, kind.floats)
)


def _load(builder: ir.IRBuilder, lanes: _Lanes, element: Type, address: Operand) -> Operand:
    if element == types.float32:
        return builder.load(point(builder, address, lanes.floats), align=1)
    values = builder.load(point(builder, address, lanes.of_integers(8)), align=1)
    return builder.sitofp(builder.zext(values, lanes.of_integers(32)), lanes.floats)


def _add_weighted(
    builder: ir.IRBuilder, total: Operand | None, values: Operand, weight: Operand
) -> Operand:
    product = builder.fmul(values, splat(builder, weight, values.type.count), flags=["contract"])
    return product if total is None else builder.fadd(total, product, flags=["contract"])


@literal_intrinsic
def zero_lanes(typing_context: object, count: Type) -> Overload | None:
    if not isinstance(count, types.IntegerLiteral):
        return None
    lanes = _Lanes(count.literal_value)
    return lanes(count), lambda *_: lanes.floats(None)


@literal_intrinsic
def load_lanes(
    typing_context: object, count: Type, address: Type, element: Type
) -> Overload | None:
    """Load values of the type of `element`, uint8 or float32."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    lanes = _Lanes(count.literal_value)

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> Operand:
        return _load(builder, lanes, element, arguments[1])

    return lanes(count, types.int64, element), emit(generate)


@intrinsic
def store_lanes(
    typing_context: object, address: Type, lanes: Type, element: Type, bias: Type
) -> Overload:
    """Store float32s unchanged. For a uint8 `element`, add `bias`, truncate and clip."""

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        address, values, _, bias = arguments
        if element == types.uint8:
            values = builder.fadd(values, splat(builder, bias, lanes.count))
            values = saturate(builder, builder.fptosi(values, lanes.of_integers(32)))
        builder.store(values, point(builder, address, values.type), align=1)

    return types.void(types.int64, lanes, element, types.float32), emit(generate)


@intrinsic
def add_weighted(typing_context: object, total: Type, lanes: Type, weight: Type) -> Overload:
    """`total + lanes * weight`."""

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> Operand:
        return _add_weighted(builder, *arguments)

    return lanes(lanes, lanes, types.float32), emit(generate)


@intrinsic
def weigh_square(
    typing_context: object, corner: Type, stride: Type, weights: Type, form: Type
) -> Overload:
    """The weighted sum of a square of pixels, in `PIXEL_LANES`.

    `weights` has pointers to the rows' and to the columns' first weight, and the step to the next.
    `form` has the square's side and the channel count, both `Constant`, and the element.
    """
    side = read_constant(form[0])
    channels = read_constant(form[1])
    element = form[2]
    row = _Lanes(max(1 << (side * channels - 1).bit_length(), PIXEL_LANES))

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> Operand | None:
        address, stride = arguments[:2]
        down, across, step = cgutils.unpack_tuple(builder, arguments[2])
        columns = None
        for _ in range(side):
            values = _load(builder, row, element, address)
            columns = _add_weighted(builder, columns, values, builder.load(down))
            address = builder.add(address, stride)
            down = builder.gep(down, [step])
        assert columns is not None
        total = None
        for first in range(0, side * channels, channels):
            pixel = shuffle(builder, columns, columns, range(first, first + PIXEL_LANES))
            total = _add_weighted(builder, total, pixel, builder.load(across))
            across = builder.gep(across, [step])
        return total

    return _Lanes(PIXEL_LANES)(types.int64, types.int64, weights, form), emit(generate)


@intrinsic
def average_rows(
    typing_context: object,
    out: Type,
    rows: Type,
    offset: Type,
    count: Type,
    inner: Type,
    outer: Type,
) -> Overload:
    """Write a weighted sum of `ROW_LANES` bytes at `offset` in each of `count` + 2 rows.

    The first and last rows have the weight `outer`, the others `inner`, with 24 fractional bits.
    """
    lanes = _Lanes(ROW_LANES)
    narrow, wide = lanes.of_integers(8), lanes.of_integers(32)
    index = ir.IntType(64)

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        out, rows, offset, count, *weights = arguments
        inner, outer = (
            splat(builder, builder.trunc(weight, wide.element), ROW_LANES) for weight in weights
        )

        def load(row: Operand) -> Operand:
            address = builder.add(builder.load(builder.gep(rows, [row])), offset)
            return builder.zext(builder.load(point(builder, address, narrow), align=1), wide)

        last = builder.add(count, index(1))
        middle = cgutils.alloca_once_value(builder, wide(None))
        with cgutils.for_range(builder, last, start=index(1)) as loop:
            builder.store(builder.add(builder.load(middle), load(loop.index)), middle)
        ends = builder.mul(builder.add(load(index(0)), load(last)), outer)
        total = builder.add(builder.mul(builder.load(middle), inner), ends)
        total = builder.lshr(
            builder.add(total, wide([1 << 23] * ROW_LANES)), wide([24] * ROW_LANES)
        )
        builder.store(builder.trunc(total, narrow), point(builder, out, narrow), align=1)

    return types.void(types.int64, rows, *[types.int64] * 4), emit(generate)
