"""The inner loop of bilinear sampling in uint8, with a SIMD lane for each output pixel.

`weigh_square` gives each channel a lane instead, which leaves most of a vector idle.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.types import Type

from ffcv_bridge.compiler.kernels.vm.intrinsics import (
    F32,
    I8,
    I32,
    I64,
    Float32,
    Int64,
    Operand,
    UInt32,
    emits,
    load,
    point,
    read_constant,
    shuffle,
    splat,
    store,
)

GROUP = 8  # The number of pixels that `blend_group` writes.

_FLOATS = ir.VectorType(F32, GROUP)
_WORDS = ir.VectorType(I32, GROUP)
_LONGS = ir.VectorType(I64, GROUP)


def _gather(builder: ir.IRBuilder, start: Operand, offsets: list[Operand]) -> list[Operand]:
    """Load 8 bytes at each offset. Returns the first 4 of each, and the last 4 of each."""
    longs = _LONGS(None)
    for lane, offset in enumerate(offsets):
        address = builder.gep(point(builder, start, I8), [builder.zext(offset, I64)])
        value = builder.load(builder.bitcast(address, I64.as_pointer()), align=1)
        longs = builder.insert_element(longs, value, I32(lane))
    words = builder.bitcast(longs, ir.VectorType(I32, 2 * GROUP))
    return [shuffle(builder, words, words, range(first, 2 * GROUP, 2)) for first in (0, 1)]


def _extract(builder: ir.IRBuilder, words: list[Operand], byte: int) -> Operand:
    shifted = builder.lshr(words[byte // 4], _WORDS([8 * (byte % 4)] * GROUP))
    return builder.sitofp(builder.and_(shifted, _WORDS([255] * GROUP)), _FLOATS)


def _interpolate(builder: ir.IRBuilder, ends: list[Operand], fraction: Operand) -> Operand:
    weights = builder.fsub(_FLOATS([1.0] * GROUP), fraction), fraction
    products = [builder.fmul(*pair, flags=["contract"]) for pair in zip(ends, weights, strict=True)]
    return builder.fadd(*products, flags=["contract"])


@emits()
def blend_group(
    builder: ir.IRBuilder,
    out: Int64,
    source: Operand,
    corners: Int64,
    fractions: Operand,
    bias: Float32,
    size: Type,
) -> None:
    """Write `GROUP` pixels of `size` bytes, a `Constant`, each blended from 2 x 2 source pixels.

    `source` is the image's address and stride, and `corners` the address of the top left pixels'
    offsets in it, as uint32s. `fractions` has the addresses of the lower and of the right pixels'
    weights. Rounding: `bias` is added, and the sum is truncated.
    """
    channels = read_constant(size)
    pixels, stride = cgutils.unpack_tuple(builder, source)
    corners = point(builder, corners, I32)
    # LLVM would replace plain loads by slower extractions from `count_in_group`'s vector.
    offsets = [
        builder.load_atomic(builder.gep(corners, [I64(lane)]), "monotonic", 4)
        for lane in range(GROUP)
    ]
    rows = [_gather(builder, row, offsets) for row in (pixels, builder.add(pixels, stride))]
    addresses = cgutils.unpack_tuple(builder, fractions)
    down, across = (load(builder, address, _FLOATS) for address in addresses)
    words = _WORDS(None)
    for channel in range(channels):
        columns = [
            _interpolate(builder, [_extract(builder, row, byte) for row in rows], down)
            for byte in (channel, channels + channel)
        ]
        total = builder.fadd(_interpolate(builder, columns, across), splat(builder, bias, GROUP))
        values = builder.shl(builder.fptosi(total, _WORDS), _WORDS([8 * channel] * GROUP))
        words = builder.or_(words, values)
    padded = builder.bitcast(words, ir.VectorType(I8, 4 * GROUP))
    packed = shuffle(builder, padded, padded, (i for i in range(4 * GROUP) if i % 4 < channels))
    store(builder, out, packed)


@emits(types.int64)
def count_in_group(builder: ir.IRBuilder, address: Int64, value: UInt32) -> Operand:
    """How many of the `GROUP` uint32s at `address` equal `value`."""
    values = load(builder, address, _WORDS)
    matches = builder.icmp_unsigned("==", values, splat(builder, value, GROUP))
    return builder.ctpop(builder.zext(builder.bitcast(matches, ir.IntType(GROUP)), I64))
