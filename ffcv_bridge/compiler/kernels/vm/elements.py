"""Conversions between float32 and the other types that a finished batch may have.

Numba has no 16-bit floats, so a kernel holds float16 as uint16, and bfloat16 as int16.
"""

import platform
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from ffcv_bridge.compiler.kernels.vm.intrinsics import intrinsic

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


@cache
def list_elements() -> dict[torch.dtype, Any]:
    """Return the `Element` setting for each dtype that this processor can convert."""
    elements = {torch.uint8: np.uint8, torch.float32: np.float32, torch.bfloat16: np.int16}
    # Without instructions for float16, LLVM would call a run-time library that Numba lacks.
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    has_float16 = "+f16c" in features or platform.machine() in ("aarch64", "arm64")
    return elements | ({torch.float16: np.uint16} if has_float16 else {})


def _widen(builder: Any, value: Any, element: Any) -> Any:
    if element == types.uint16:
        return builder.fpext(builder.bitcast(value, ir.HalfType()), _F32)
    if element == types.int16:
        return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _F32)
    return builder.uitofp(value, _F32) if element == types.uint8 else value


def _narrow(builder: Any, value: Any, element: Any) -> Any:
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
def widen(typing_context: Any, value: Any) -> Any:
    """Convert an element to float32."""
    return types.float32(value), lambda _, builder, __, values: _widen(builder, values[0], value)


@intrinsic
def narrow(typing_context: Any, value: Any, element: Any) -> Any:
    """Round a float32 to the type of `element`, half to even. For uint8 it must be in range."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _narrow(builder, arguments[0], element)

    return element(types.float32, element), generate
