"""Intrinsics for what Numba lacks: raw pointers, indirect calls and explicit SIMD vectors.

The vector code is generic LLVM IR, which compiles to whatever instructions the CPU has.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic as _intrinsic

intrinsic: Callable[..., Any] = _intrinsic
literal_intrinsic: Callable[..., Any] = _intrinsic(prefer_literal=True)

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Operand(Protocol):
    """A value in LLVM IR: a constant, an argument or an instruction's result."""

    type: Any  # An `ir.Type`. Which attributes it has is known only to the intrinsic.


Codegen = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[Operand]], Operand | None]
Overload = tuple[Signature, Codegen]  # What an intrinsic returns for its arguments' types.


def emit(generate: Callable[[ir.IRBuilder, Sequence[Operand]], Operand | None]) -> Codegen:
    """Adapt a code generator that needs neither Numba's context nor the signature."""
    return lambda context, builder, signature, arguments: generate(builder, arguments)


def point(builder: ir.IRBuilder, address: Operand, element: ir.Type) -> Operand:
    return builder.inttoptr(address, element.as_pointer())


def splat(builder: ir.IRBuilder, value: Operand, lanes: int) -> Operand:
    vector = ir.VectorType(value.type, lanes)(None)
    vector = builder.insert_element(vector, value, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, lanes)(None))


def shuffle(
    builder: ir.IRBuilder, first: Operand, second: Operand, order: Iterable[int]
) -> Operand:
    """Pick lanes by their index in the concatenation of two vectors."""
    indices = list(order)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(indices))(indices))


def saturate(builder: ir.IRBuilder, integers: Operand) -> Operand:
    """Clip a vector of signed integers to uint8."""
    count = integers.type.count
    for comparison, value in (("<", 0), (">", 255)):
        limit = integers.type([value] * count)
        integers = builder.select(builder.icmp_signed(comparison, integers, limit), limit, integers)
    return builder.trunc(integers, ir.VectorType(_I8, count))


@intrinsic
def pointer(typing_context: object, address: Type, element: Type) -> Overload:
    """`pointer(address, np.uint8)`: indexed like a C pointer, without checks or wraparound.

    `element` is a NumPy scalar type, or a value of that type.
    """
    result = types.CPointer(element if isinstance(element, types.Number) else element.dtype)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Sequence[Operand]
    ) -> Operand:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), generate


@intrinsic
def address_of(typing_context: object, record: Type) -> Overload:
    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> Operand:
        return builder.ptrtoint(arguments[0], _I64)

    return types.int64(record), emit(generate)


@intrinsic
def size_of(typing_context: object, element: Type) -> Overload:
    """The size in bytes of `element`'s type, as a compile-time constant."""
    return types.int64(element), lambda *_: _I64(element.bitwidth // 8)


def read_constant(setting: Type) -> int:
    """Return the value that the Numba type of a `Constant` setting stands for."""
    return setting.count - 1


@intrinsic
def constant(typing_context: object, setting: Type) -> Overload:
    """The value of a `Constant` setting."""
    return types.int64(setting), lambda *_: _I64(read_constant(setting))


@intrinsic
def multiply_add(typing_context: object, first: Type, second: Type, addend: Type) -> Overload:
    """`first * second + addend` in float32, fused where the CPU has FMA, as in the libraries."""

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> Operand:
        f32 = ir.FloatType()
        shape = ir.FunctionType(f32, [f32] * 3)
        function = builder.module.declare_intrinsic("llvm.fmuladd", [f32], shape)
        return builder.call(function, arguments)

    return types.float32(*[types.float32] * 3), emit(generate)


@intrinsic
def call(typing_context: object, address: Type, arguments: Type) -> Overload:
    """Call the C function at `address` with a tuple of integers and addresses."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[Operand]
    ) -> Operand:
        integers = [
            context.cast(builder, value, kind, types.int64)
            for value, kind in zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        ]
        function_type = ir.FunctionType(_I64, [_I64] * len(integers))
        return builder.call(point(builder, values[0], function_type), integers)

    return types.int64(types.int64, arguments), generate


@intrinsic
def copy_bytes(typing_context: object, destination: Type, source: Type, count: Type) -> Overload:
    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        to, origin = (point(builder, address, _I8) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)

    return types.void(*[types.int64] * 3), emit(generate)
