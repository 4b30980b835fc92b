"""SIMD vectors for sums that should stay in registers.

Loads and stores move all lanes, however few are needed. Scratch buffers are padded for that.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import default_manager, models
from numba.core.types import Type

from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers
from ffcv_bridge.compiler.kernels.vm.intrinsics import (
    F32,
    I8,
    I32,
    I64,
    Float32,
    Int32,
    Int64,
    Operand,
    call_llvm,
    emits,
    load,
    read_constant,
    saturate,
    shuffle,
    splat,
    store,
)
from ffcv_bridge.compiler.kernels.vm.jit import inlined

PIXEL_LANES = 4
ROW_LANES = 32


class _Lanes(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"Lanes{count}")
        self.floats = ir.VectorType(F32, count)


default_manager.register(
    _Lanes, lambda manager, kind: models.PrimitiveModel(manager, kind, kind.floats)
)


def _load(builder: ir.IRBuilder, count: int, address: Operand, element: Type) -> Operand:
    floats = ir.VectorType(F32, count)
    if element == types.float32:
        return load(builder, address, floats)
    values = load(builder, address, ir.VectorType(I8, count))
    return builder.sitofp(builder.zext(values, ir.VectorType(I32, count)), floats)


def _add_weighted(
    builder: ir.IRBuilder, total: Operand | None, values: Operand, weight: Operand
) -> Operand:
    product = builder.fmul(values, splat(builder, weight, values.type.count), flags=["contract"])
    return product if total is None else builder.fadd(total, product, flags=["contract"])


@emits(lambda count: _Lanes(count.literal_value))
def zero_lanes(builder: ir.IRBuilder, count: Type) -> Operand:
    return ir.VectorType(F32, count.literal_value)(None)


@emits(lambda count, *_: _Lanes(count.literal_value))
def load_lanes(builder: ir.IRBuilder, count: Type, address: Int64, element: Type) -> Operand:
    """Load values of the type of `element`, uint8 or float32."""
    return _load(builder, count.literal_value, address, element)


@emits()
def store_lanes(
    builder: ir.IRBuilder, address: Int64, lanes: Operand, element: Type, bias: Float32
) -> None:
    """Store float32s unchanged. For a uint8 `element`, add `bias`, truncate and clip."""
    if element == types.uint8:
        count = lanes.type.count
        lanes = builder.fadd(lanes, splat(builder, bias, count))
        lanes = saturate(builder, builder.fptosi(lanes, ir.VectorType(I32, count)), 0, 255)
        lanes = builder.trunc(lanes, ir.VectorType(I8, count))
    store(builder, address, lanes)


@emits(lambda total, *_: total)
def add_weighted(builder: ir.IRBuilder, total: Operand, lanes: Operand, weight: Float32) -> Operand:
    """`total + lanes * weight`."""
    return _add_weighted(builder, total, lanes, weight)


@emits(lambda lanes: lanes)
def round_lanes(builder: ir.IRBuilder, lanes: Operand) -> Operand:
    """Round half to even."""
    return call_llvm(builder, f"rint.v{lanes.type.count}f32", lanes.type, lanes)


@inlined
def sum_taps(
    source: int, element: object, offsets: Integers, weights: Floats, count: int
) -> object:
    """Return the weighted sum of `count` vectors of `ROW_LANES`, at byte offsets from `source`."""
    total = zero_lanes(ROW_LANES)
    for tap in range(count):
        values = load_lanes(ROW_LANES, source + offsets[tap], element)
        total = add_weighted(total, values, weights[tap])
    return total


@emits(_Lanes(PIXEL_LANES))
def weigh_square(
    builder: ir.IRBuilder, corner: Int64, stride: Int64, weights: Operand, form: Type
) -> Operand | None:
    """The weighted sum of a square of pixels.

    `weights` has pointers to the rows' and to the columns' first weight, and the step to the next.
    `form` has the square's side and the channel count, both `Constant`, and the element.
    """
    side = read_constant(form[0])
    channels = read_constant(form[1])
    count = max(1 << (side * channels - 1).bit_length(), PIXEL_LANES)
    down, across, step = cgutils.unpack_tuple(builder, weights)
    columns = None
    for _ in range(side):
        values = _load(builder, count, corner, form[2])
        columns = _add_weighted(builder, columns, values, builder.load(down))
        corner = builder.add(corner, stride)
        down = builder.gep(down, [step])
    assert columns is not None
    total = None
    for first in range(0, side * channels, channels):
        pixel = shuffle(builder, columns, columns, range(first, first + PIXEL_LANES))
        total = _add_weighted(builder, total, pixel, builder.load(across))
        across = builder.gep(across, [step])
    return total


@emits()
def average_rows(
    builder: ir.IRBuilder,
    out: Int64,
    rows: Operand,
    offset: Int64,
    count: Int64,
    inner: Int32,
    outer: Int32,
) -> None:
    """Write a weighted sum of `ROW_LANES` bytes at `offset` in each of `count` + 2 rows.

    The first and last rows have the weight `outer`, the others `inner`, with 24 fractional bits.
    """
    narrow, wide = ir.VectorType(I8, ROW_LANES), ir.VectorType(I32, ROW_LANES)
    inner, outer = (splat(builder, weight, ROW_LANES) for weight in (inner, outer))

    def load_row(row: Operand) -> Operand:
        address = builder.add(builder.load(builder.gep(rows, [row])), offset)
        return builder.zext(load(builder, address, narrow), wide)

    last = builder.add(count, I64(1))
    middle = cgutils.alloca_once_value(builder, wide(None))
    with cgutils.for_range(builder, last, start=I64(1)) as loop:
        builder.store(builder.add(builder.load(middle), load_row(loop.index)), middle)
    ends = builder.mul(builder.add(load_row(I64(0)), load_row(last)), outer)
    total = builder.add(builder.mul(builder.load(middle), inner), ends)
    total = builder.add(total, wide([1 << 23] * ROW_LANES))
    store(builder, out, builder.trunc(builder.lshr(total, wide([24] * ROW_LANES)), narrow))
