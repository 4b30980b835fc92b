"""The inner loop of bilinear sampling in uint8, with a SIMD lane for each output pixel.

`weigh_square` gives each channel a lane instead, which leaves most of a vector idle.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.types import Type

from ffcv_bridge.compiler.kernels.vm.intrinsics import (
    Operand,
    Overload,
    emit,
    intrinsic,
    point,
    read_constant,
    shuffle,
    splat,
)

GROUP = 8  # The number of pixels that `blend_group` writes.

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), GROUP)
_WORDS = ir.VectorType(_I32, GROUP)
_LONGS = ir.VectorType(_I64, GROUP)


def _gather(builder: ir.IRBuilder, start: Operand, offsets: list[Operand]) -> list[Operand]:
    """Load 8 bytes at each offset. Returns the first 4 of each, and the last 4 of each."""
    longs = _LONGS(None)
    for lane, offset in enumerate(offsets):
        address = builder.gep(point(builder, start, ir.IntType(8)), [builder.zext(offset, _I64)])
        value = builder.load(builder.bitcast(address, _I64.as_pointer()), align=1)
        longs = builder.insert_element(longs, value, _I32(lane))
    words = builder.bitcast(longs, ir.VectorType(_I32, 2 * GROUP))
    return [shuffle(builder, words, words, range(first, 2 * GROUP, 2)) for first in (0, 1)]


def _extract(builder: ir.IRBuilder, words: list[Operand], byte: int) -> Operand:
    shifted = builder.lshr(words[byte // 4], _WORDS([8 * (byte % 4)] * GROUP))
    return builder.sitofp(builder.and_(shifted, _WORDS([255] * GROUP)), _FLOATS)


def _interpolate(builder: ir.IRBuilder, ends: list[Operand], fraction: Operand) -> Operand:
    weights = builder.fsub(_FLOATS([1.0] * GROUP), fraction), fraction
    products = [builder.fmul(*pair, flags=["contract"]) for pair in zip(ends, weights, strict=True)]
    return builder.fadd(*products, flags=["contract"])


@intrinsic
def blend_group(
    typing_context: object,
    out: Type,
    source: Type,
    corners: Type,
    fractions: Type,
    bias: Type,
    size: Type,
) -> Overload:
    """Write `GROUP` pixels of `size` bytes, a `Constant`, each blended from 2 x 2 source pixels.

    `source` is the image's address and stride, and `corners` the address of the top left pixels'
    offsets in it, as uint32s. `fractions` has the addresses of the lower and of the right pixels'
    weights. Rounding: `bias` is added, and the sum is truncated.
    """
    channels = read_constant(size)

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        out, source, corners, fractions, bias, _ = arguments
        pixels, stride = cgutils.unpack_tuple(builder, source)
        corners = point(builder, corners, _I32)
        # LLVM would replace plain loads by slower extractions from `count_in_group`'s vector.
        offsets = [
            builder.load_atomic(builder.gep(corners, [_I64(lane)]), "monotonic", 4)
            for lane in range(GROUP)
        ]
        rows = [_gather(builder, row, offsets) for row in (pixels, builder.add(pixels, stride))]
        down, across = (
            builder.load(point(builder, builder.extract_value(fractions, axis), _FLOATS), align=1)
            for axis in range(2)
        )
        words = _WORDS(None)
        for channel in range(channels):
            columns = [
                _interpolate(builder, [_extract(builder, row, byte) for row in rows], down)
                for byte in (channel, channels + channel)
            ]
            total = builder.fadd(
                _interpolate(builder, columns, across), splat(builder, bias, GROUP)
            )
            values = builder.shl(builder.fptosi(total, _WORDS), _WORDS([8 * channel] * GROUP))
            words = builder.or_(words, values)
        padded = builder.bitcast(words, ir.VectorType(ir.IntType(8), 4 * GROUP))
        packed = shuffle(builder, padded, padded, (i for i in range(4 * GROUP) if i % 4 < channels))
        builder.store(packed, point(builder, out, packed.type), align=1)

    pair = types.UniTuple(types.int64, 2)
    return types.void(types.int64, pair, types.int64, pair, types.float32, size), emit(generate)


@intrinsic
def count_in_group(typing_context: object, address: Type, value: Type) -> Overload:
    """How many of the `GROUP` uint32s at `address` equal `value`."""

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> Operand:
        values = builder.load(point(builder, arguments[0], _WORDS), align=1)
        wanted = splat(builder, builder.trunc(arguments[1], _I32), GROUP)
        matches = builder.bitcast(builder.icmp_unsigned("==", values, wanted), ir.IntType(GROUP))
        return builder.ctpop(builder.zext(matches, _I64))

    return types.int64(types.int64, types.int64), emit(generate)
