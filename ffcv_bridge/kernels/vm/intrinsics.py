"""Intrinsics for what Numba lacks: raw pointers, indirect calls and explicit SIMD vectors.

The vector code is generic LLVM IR, which compiles to whatever instructions the CPU has.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic

intrinsic: Callable[..., Any] = _intrinsic
literal_intrinsic: Callable[..., Any] = _intrinsic(prefer_literal=True)

BLOCK = 16  # Side of the square that `transpose_block` moves.

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def point(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def splat(builder: Any, value: Any, lanes: int) -> Any:
    vector = ir.VectorType(value.type, lanes)(None)
    vector = builder.insert_element(vector, value, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, lanes)(None))


def shuffle(builder: Any, first: Any, second: Any, order: Iterable[int]) -> Any:
    """Pick lanes by their index in the concatenation of two vectors."""
    indices = list(order)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(indices))(indices))


def saturate(builder: Any, integers: Any) -> Any:
    """Clip a vector of signed integers to uint8."""
    count = integers.type.count
    for comparison, value in (("<", 0), (">", 255)):
        limit = integers.type([value] * count)
        integers = builder.select(builder.icmp_signed(comparison, integers, limit), limit, integers)
    return builder.trunc(integers, ir.VectorType(_I8, count))


@intrinsic
def pointer(typing_context: Any, address: Any, element: Any) -> Any:
    """`pointer(address, np.uint8)`: indexed like a C pointer, without checks or wraparound.

    `element` is a NumPy scalar type, or a value of that type.
    """
    result = types.CPointer(element if isinstance(element, types.Number) else element.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), generate


@intrinsic
def address_of(typing_context: Any, record: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], _I64)

    return types.int64(record), generate


@intrinsic
def size_of(typing_context: Any, element: Any) -> Any:
    """The size in bytes of `element`'s type, as a compile-time constant."""
    return types.int64(element), lambda *_: _I64(element.bitwidth // 8)


def read_constant(setting: Any) -> int:
    """Return the value that the Numba type of a `Constant` setting stands for."""
    return setting.count - 1


@intrinsic
def constant(typing_context: Any, setting: Any) -> Any:
    """The value of a `Constant` setting."""
    return types.int64(setting), lambda *_: _I64(read_constant(setting))


@intrinsic
def multiply_add(typing_context: Any, first: Any, second: Any, addend: Any) -> Any:
    """`first * second + addend` in float32, fused where the CPU has FMA, as in the libraries."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        f32 = ir.FloatType()
        shape = ir.FunctionType(f32, [f32] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [f32], shape)
        return builder.call(function, arguments)

    return types.float32(*[types.float32] * 3), generate


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of integers and addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integers = [
            context.cast(builder, value, kind, types.int64)
            for value, kind in zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        ]
        function_type = ir.FunctionType(_I64, [_I64] * len(integers))
        return builder.call(point(builder, values[0], function_type), integers)

    return types.int64(types.int64, arguments), generate


@intrinsic
def copy_bytes(typing_context: Any, destination: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, origin = (point(builder, address, _I8) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)

    return types.void(*[types.int64] * 3), generate


@literal_intrinsic
def weigh_rows(
    typing_context: Any, lanes: Any, out: Any, source: Any, stride: Any, taps: Any, bits: Any
) -> Any:
    """Write the weighted sum of rows of `lanes` bytes each, `stride` bytes apart, to `out`.

    `taps` is the address of int32s: the number of rows, at least one, then their weights.
    Rounding: weights have `bits` fractional bits; the sum is rounded half up and clipped to uint8.
    """
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    width = lanes.literal_value
    narrow, wide = ir.VectorType(_I8, width), ir.VectorType(_I32, width)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, out, source, stride, taps, bits = arguments
        taps = point(builder, taps, _I32)
        shift = builder.trunc(bits, _I32)
        half = builder.lshr(builder.shl(_I32(1), shift), _I32(1))
        total = cgutils.alloca_once_value(builder, splat(builder, half, width))
        with cgutils.for_range(builder, builder.sext(builder.load(taps), _I64)) as loop:
            row = builder.add(source, builder.mul(loop.index, stride))
            values = builder.zext(builder.load(point(builder, row, narrow), align=1), wide)
            weight = builder.load(builder.gep(taps, [builder.add(loop.index, _I64(1))]))
            product = builder.mul(values, splat(builder, weight, width))
            builder.store(builder.add(builder.load(total), product), total)
        result = builder.ashr(builder.load(total), splat(builder, shift, width))
        builder.store(saturate(builder, result), point(builder, out, narrow), align=1)

    return types.void(lanes, *[types.int64] * 5), generate


@intrinsic
def transpose_block(
    typing_context: Any, out: Any, out_stride: Any, source: Any, source_stride: Any
) -> Any:
    """Write the transpose of a square of `BLOCK` x `BLOCK` bytes to `out`."""
    row_type, half = ir.VectorType(_I8, BLOCK), BLOCK // 2
    zips = [
        ir.VectorType(_I32, BLOCK)([start + i // 2 + i % 2 * BLOCK for i in range(BLOCK)])
        for start in (0, half)
    ]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, out_stride, source, source_stride = arguments

        def locate(base: Any, stride: Any, row: int) -> Any:
            return point(builder, builder.add(base, builder.mul(stride, _I64(row))), row_type)

        rows = [builder.load(locate(source, source_stride, i), align=1) for i in range(BLOCK)]
        # Each round of interleaving moves one bit of the row index into the column index.
        for _ in range(BLOCK.bit_length() - 1):
            rows = [
                builder.shuffle_vector(rows[i], rows[i + half], order)
                for i in range(half)
                for order in zips
            ]
        for i, row in enumerate(rows):
            builder.store(row, locate(out, out_stride, i), align=1)

    return types.void(*[types.int64] * 4), generate
