"""Intrinsics for what Numba lacks: raw pointers, indirect calls and explicit SIMD vectors.

The vector code is generic LLVM IR, which compiles to whatever instructions the CPU has.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Protocol

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.types import Type
from numba.core.typing import Signature
from numba.extending import intrinsic as _intrinsic

intrinsic: Callable[..., Any] = _intrinsic

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()


class Operand(Protocol):
    """A value in LLVM IR: a constant, an argument or an instruction's result."""

    type: Any  # An `ir.Type`. Which attributes it has is known only to the intrinsic.


Int32 = Annotated[Operand, types.int32]
UInt32 = Annotated[Operand, types.uint32]
Int64 = Annotated[Operand, types.int64]
Float32 = Annotated[Operand, types.float32]

Codegen = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[Operand]], Operand | None]
Overload = tuple[Signature, Codegen]  # What an intrinsic returns for its arguments' types.


def emits(
    result: Type | Callable[..., Type] = types.void,
) -> Callable[[Callable[..., Operand | None]], Callable[..., Any]]:
    """Make an intrinsic of a function that takes an IR builder, and then the intrinsic's arguments.

    Each parameter's annotation says what it gets: `Int64` and the like, the argument cast to that
    type; `Operand`, the argument as it is; `Type`, only its Numba type, which may be a literal.

    Args:
        result: The result's Numba type, or a function that finds it from the arguments' types.
    """

    def decorate(generate: Callable[..., Operand | None]) -> Callable[..., Any]:
        hints = [hint for name, hint in generate.__annotations__.items() if name != "return"][1:]
        casts = [getattr(hint, "__metadata__", [None])[0] for hint in hints]
        statics = [number for number, hint in enumerate(hints) if hint is Type]

        def overload(typing_context: object, *given: Type) -> Overload:
            def codegen(
                context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[Operand]
            ) -> Operand | None:
                operands = cgutils.unpack_tuple(builder, values[0])
                for number in statics:
                    operands[number] = given[number]
                return generate(builder, *operands)

            parameters = [cast or kind for cast, kind in zip(casts, given, strict=True)]
            returned = result if isinstance(result, Type) else result(*given)
            return returned(types.StarArgTuple.from_types(parameters)), codegen

        overload.__name__ = generate.__name__
        return _intrinsic(prefer_literal=True)(overload)

    return decorate


def point(builder: ir.IRBuilder, address: Operand, element: ir.Type) -> Operand:
    return builder.inttoptr(address, element.as_pointer())


def load(builder: ir.IRBuilder, address: Operand, vector: ir.Type) -> Operand:
    """Load from an integer address, which need not be aligned."""
    return builder.load(point(builder, address, vector), align=1)


def store(builder: ir.IRBuilder, address: Operand, vector: Operand) -> None:
    builder.store(vector, point(builder, address, vector.type), align=1)


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: Operand) -> Operand:
    """Call one of LLVM's own intrinsics."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, operands)


def splat(builder: ir.IRBuilder, value: Operand, lanes: int) -> Operand:
    vector = ir.VectorType(value.type, lanes)(None)
    vector = builder.insert_element(vector, value, I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, lanes)(None))


def shuffle(
    builder: ir.IRBuilder, first: Operand, second: Operand, order: Iterable[int]
) -> Operand:
    """Pick lanes by their index in the concatenation of two vectors."""
    indices = list(order)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(indices))


def saturate(builder: ir.IRBuilder, integers: Operand, low: int, high: int) -> Operand:
    """Clip a vector of signed integers."""
    for comparison, value in (("<", low), (">", high)):
        limit = integers.type([value] * integers.type.count)
        integers = builder.select(builder.icmp_signed(comparison, integers, limit), limit, integers)
    return integers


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


@emits(types.int64)
def address_of(builder: ir.IRBuilder, record: Operand) -> Operand:
    return builder.ptrtoint(record, I64)


@emits(types.int64)
def size_of(builder: ir.IRBuilder, element: Type) -> Operand:
    """The size in bytes of `element`'s type, as a compile-time constant."""
    return I64(element.bitwidth // 8)


def read_constant(setting: Type) -> int:
    """Return the value that the Numba type of a `Constant` setting stands for."""
    return setting.count - 1


@emits(types.int64)
def constant(builder: ir.IRBuilder, setting: Type) -> Operand:
    """The value of a `Constant` setting."""
    return I64(read_constant(setting))


@emits(types.float32)
def multiply_add(builder: ir.IRBuilder, a: Float32, b: Float32, addend: Float32) -> Operand:
    """`a * b + addend`, fused where the CPU has FMA, as in the libraries."""
    return call_llvm(builder, "fmuladd.f32", F32, a, b, addend)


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
        function_type = ir.FunctionType(I64, [I64] * len(integers))
        return builder.call(point(builder, values[0], function_type), integers)

    return types.int64(types.int64, arguments), generate


@emits()
def copy_bytes(builder: ir.IRBuilder, destination: Int64, source: Int64, count: Int64) -> None:
    to, origin = (point(builder, address, I8) for address in (destination, source))
    cgutils.raw_memcpy(builder, to, origin, count, 1)
