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
