"""Conversions between float32 and the other types that a finished batch may have.

Numba has no 16-bit floats, so a kernel holds float16 as uint16, and bfloat16 as int16.
"""

import platform
from functools import cache

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.core.types import Type

from ffcv_bridge.compiler.kernels.vm.intrinsics import F32, I8, I16, I32, Float32, Operand, emits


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


@emits(types.float32)
def widen(builder: ir.IRBuilder, value: Operand, element: Type) -> Operand:
    """Convert a value of the type of `element` to float32."""
    if element == types.uint16:
        return builder.fpext(builder.bitcast(value, ir.HalfType()), F32)
    if element == types.int16:
        return builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), F32)
    return builder.uitofp(value, F32) if element == types.uint8 else value


@emits(lambda value, element: element)
def narrow(builder: ir.IRBuilder, value: Float32, element: Type) -> Operand:
    """Round to the type of `element`, half to even. For uint8 the value must be in range."""
    if element == types.uint16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)
    if element == types.int16:
        bits = builder.bitcast(value, I32)
        is_odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
        bits = builder.add(bits, builder.add(is_odd, I32(0x7FFF)))
        return builder.trunc(builder.lshr(bits, I32(16)), I16)
    if element == types.uint8:
        # The sum has no bits left for a fraction, so its last byte is the rounded value.
        bits = builder.bitcast(builder.fadd(value, F32(2.0**23)), I32)
        return builder.trunc(bits, I8)
    return value
