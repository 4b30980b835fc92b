"""A vector of float32s that holds one pixel, for loops that fetch pixels from scattered places.

Loads and stores move all lanes, whatever the number of channels. Scratch memory has room for that.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import default_manager, models

from ffcv_bridge.kernels.intrinsics import intrinsic, point, splat

LANES = 4

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS, _BYTES = (ir.VectorType(ir.IntType(bits), LANES) for bits in (32, 8))


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")
default_manager.register(
    _LanesType, lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS)
)


@intrinsic
def zero_lanes(typing_context: Any) -> Any:
    return _lanes(), lambda *_: _FLOATS(None)


@intrinsic
def load_lanes(typing_context: Any, address: Any, element: Any) -> Any:
    """Load values of the type of `element`, uint8 or float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if element == types.float32:
            return builder.load(point(builder, arguments[0], _FLOATS), align=1)
        levels = builder.load(point(builder, arguments[0], _BYTES), align=1)
        return builder.sitofp(builder.zext(levels, _INTEGERS), _FLOATS)

    return _lanes(types.int64, element), generate


@intrinsic
def store_lanes(typing_context: Any, address: Any, lanes: Any, element: Any, bias: Any) -> Any:
    """Store floats as they are. For uint8, add `bias`, truncate and clip."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, values, _, bias = arguments
        if element == types.uint8:
            values = builder.fptosi(builder.fadd(values, splat(builder, bias, LANES)), _INTEGERS)
            for comparison, level in (("<", 0), (">", 255)):
                limit = _INTEGERS([level] * LANES)
                is_beyond = builder.icmp_signed(comparison, values, limit)
                values = builder.select(is_beyond, limit, values)
            values = builder.trunc(values, _BYTES)
        builder.store(values, point(builder, address, values.type), align=1)

    return types.void(types.int64, _lanes, element, types.float32), generate


@intrinsic
def add_weighted(typing_context: Any, total: Any, lanes: Any, weight: Any) -> Any:
    """`total + lanes * weight`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, values, weight = arguments
        product = builder.fmul(values, splat(builder, weight, LANES), flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])

    return _lanes(_lanes, _lanes, types.float32), generate
