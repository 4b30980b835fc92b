"""Conversions between float32 and the other types that a finished batch may have.

Numba has no 16-bit floats, so a kernel holds float16 as uint16, and bfloat16 as int16.
"""

import platform
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.core.types import Type

from ffcv_bridge.compiler.kernels.vm.intrinsics import Operand, Overload, emit, intrinsic

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


@cache
def list_elements() -> dict[torch.dtype, type]:
    """Return the `Element` setting for each dtype that this processor can convert."""
    elements: dict[torch.dtype, type] = {torch.uint8: np.uint8, torch.float32: np.float32}
    elements[torch.bfloat16] = np.int16
    # Without instructions for float16, LLVM would call a run-time library that Numba lacks.
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    if "+f16c" in features or platform.machine() in ("aarch64", "arm64"):
        elements[torch.float16] = np.uint16
    return elements


def _widen(builder: ir.IRBuilder, value: Operand, element: Type) -> Operand:
    if element == types.uint16:
        return builder.fpext(builder.bitcast(value, ir.HalfType()), _F32)
    if element == types.int16:
        return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _F32)
    return builder.uitofp(value, _F32) if element == types.uint8 else value


def _narrow(builder: ir.IRBuilder, value: Operand, element: Type) -> Operand:
    if element == types.uint16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
    if element == types.int16:
        bits = builder.bitcast(value, _I32)
        is_odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        bits = builder.add(bits, builder.add(is_odd, _I32(0x7FFF)))
        return builder.trunc(builder.lshr(bits, _I32(16)), _I16)
    if element == types.uint8:
        # The sum has no bits left for a fraction, so its last byte is the rounded value.
        bits = builder.bitcast(builder.fadd(value, _F32(2.0**23)), _I32)
        return builder.trunc(bits, ir.IntType(8))
    return value


@intrinsic
def widen(typing_context: object, value: Type) -> Overload:
    """Convert an element to float32."""
    return types.float32(value), lambda _, builder, __, values: _widen(builder, values[0], value)


@intrinsic
def narrow(typing_context: object, value: Type, element: Type) -> Overload:
    """Round a float32 to the type of `element`, half to even. For uint8 it must be in range."""

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> Operand:
        return _narrow(builder, arguments[0], element)

    return element(types.float32, element), emit(generate)
