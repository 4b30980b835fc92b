"""Vector intrinsics for resizing uint8 images: weighted sums of rows, and transposition.

x86 shuffles cheaply only within each 16-byte block of a vector. So every shuffle here stays within
blocks, and a wider vector just does the work of more blocks at once.
"""

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.types import Type

from ffcv_bridge.compiler.kernels.geometry.taps import PILLOW_BITS
from ffcv_bridge.compiler.kernels.vm.intrinsics import (
    I8,
    I16,
    I32,
    I64,
    Int32,
    Int64,
    Operand,
    call_llvm,
    emits,
    load,
    point,
    saturate,
    shuffle,
    splat,
    store,
)

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
BLOCK = 16
VECTOR = 64 if "+avx512bw" in _FEATURES else 32 if "+avx2" in _FEATURES else BLOCK  # In bytes.

# x86's instructions by vector width. LLVM often fails to find them in the portable code.
_X86 = {
    16: ("sse2.pmadd.wd", "sse2.packssdw.128", "sse2.packuswb.128"),
    32: ("avx2.pmadd.wd", "avx2.packssdw", "avx2.packuswb"),
    64: ("avx512.pmaddw.d.512", "avx512.packssdw.512", "avx512.packuswb.512"),
}


def _interleave(builder: ir.IRBuilder, first: Operand, second: Operand) -> list[Operand]:
    """Interleave two vectors of bytes: the lower half of each block, and then the upper half."""
    count = first.type.count
    order = [at + i // 2 + i % 2 * count for at in range(0, count, BLOCK) for i in range(BLOCK)]
    return [shuffle(builder, first, second, [lane + half for lane in order]) for half in (0, 8)]


def _pack(builder: ir.IRBuilder, first: Operand, second: Operand) -> Operand:
    """Clip two vectors of int32 to int16, or of int16 to uint8. A block gets one block of each."""
    count = first.type.count
    bits = first.type.element.width
    result = ir.VectorType(ir.IntType(bits // 2), 2 * count)
    size = 8 * BLOCK // bits
    if "+sse2" in _FEATURES:
        name = _X86[count * bits // 8][1 if bits == 32 else 2]
        return call_llvm(builder, f"x86.{name}", result, first, second)
    order = [
        at + base + i for at in range(0, count, size) for base in (0, count) for i in range(size)
    ]
    low, high = (-32768, 32767) if bits == 32 else (0, 255)
    values = saturate(builder, shuffle(builder, first, second, order), low, high)
    return builder.trunc(values, result)


def _multiply_pairs(builder: ir.IRBuilder, first: Operand, second: Operand) -> Operand:
    """Return the dot product of each pair of int16s, in the type of `second`."""
    count = 2 * second.type.count
    factors = [builder.bitcast(operand, ir.VectorType(I16, count)) for operand in (first, second)]
    if "+sse2" in _FEATURES:
        return call_llvm(builder, f"x86.{_X86[2 * count][0]}", second.type, *factors)
    products = builder.mul(*(builder.sext(factor, ir.VectorType(I32, count)) for factor in factors))
    return builder.add(*(shuffle(builder, products, products, range(i, count, 2)) for i in (0, 1)))


def _sum_rows(
    builder: ir.IRBuilder, width: int, place: Operand, taps: Operand, halves: int
) -> list[Operand]:
    """Return four vectors of int32 sums, using the lower half of each weight, or both halves."""
    narrow, wide = ir.VectorType(I8, width), ir.VectorType(I32, width // 4)
    sums = [
        [cgutils.alloca_once_value(builder, wide(None)) for _ in range(4)] for _ in range(halves)
    ]
    source, stride = cgutils.unpack_tuple(builder, place)
    count = builder.sext(builder.load(taps), I64)
    with cgutils.for_range_slice(builder, I64(0), count, I64(2)) as (tap, _):
        # An odd count's last row is read twice, the second time with a weight of zero.
        has_next = builder.icmp_signed("<", builder.add(tap, I64(1)), count)
        first = builder.add(source, builder.mul(tap, stride))
        second = builder.add(first, builder.select(has_next, stride, I64(0)))
        rows = [load(builder, address, narrow) for address in (first, second)]
        pairs = _interleave(builder, *rows)
        pairs = [vector for pair in pairs for vector in _interleave(builder, pair, narrow(None))]
        for half, totals in enumerate(sums):
            weights = builder.load(builder.gep(taps, [builder.add(tap, I64(1 + half))]))
            for total, values in zip(totals, pairs, strict=True):
                products = _multiply_pairs(builder, values, splat(builder, weights, wide.count))
                builder.store(builder.add(builder.load(total), products), total)
    lower, *upper = ([builder.load(total) for total in totals] for totals in sums)
    for totals in upper:
        shifted = [builder.shl(total, wide([16] * wide.count)) for total in totals]
        lower = list(map(builder.add, lower, shifted))
    return lower


@emits()
def weigh_rows(
    builder: ir.IRBuilder, size: Type, out: Int64, rows: Operand, taps: Int64, bits: Int32
) -> None:
    """Write the weighted sum of rows of `size` bytes to `out`. `rows` is an address and a stride.

    `taps` is the address of the count in an entry from `build_taps`. Weights have `bits` fractional
    bits, and fit an int16 unless those are `PILLOW_BITS`. Rounding: half up.
    """
    width = size.literal_value
    taps = point(builder, taps, I32)
    is_wide = builder.icmp_signed("==", bits, I32(PILLOW_BITS))
    half = builder.lshr(builder.shl(I32(1), bits), I32(1))
    half, bits = (splat(builder, scalar, width // 4) for scalar in (half, bits))
    with builder.if_else(is_wide) as branches:
        for branch, halves in zip(branches, (2, 1), strict=True):
            with branch:
                sums = _sum_rows(builder, width, rows, taps, halves)
                sums = [builder.ashr(builder.add(total, half), bits) for total in sums]
                words = _pack(builder, *sums[:2]), _pack(builder, *sums[2:])
                store(builder, out, _pack(builder, *words))


def _transpose(builder: ir.IRBuilder, vectors: list[Operand]) -> list[Operand]:
    """Transpose each square of bytes that one block of all the `BLOCK` vectors forms."""
    half = BLOCK // 2
    for _ in range(BLOCK.bit_length() - 1):  # A round moves one bit of the row into the column.
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [vector for pair in pairs for vector in _interleave(builder, *pair)]
    return vectors


def _locate_rows(builder: ir.IRBuilder, rows: Operand, height: Operand) -> list[list[Operand]]:
    """Return the addresses of each square's rows. Squares overlap so as not to exceed `height`."""
    address, stride = cgutils.unpack_tuple(builder, rows)
    last = builder.sub(height, I64(BLOCK))
    squares = []
    for top in map(I64, range(0, VECTOR, BLOCK)):
        top = builder.select(builder.icmp_signed("<", top, last), top, last)
        offsets = [builder.mul(builder.add(top, I64(row)), stride) for row in range(BLOCK)]
        squares.append([builder.add(address, offset) for offset in offsets])
    return squares


@emits()
def gather_columns(builder: ir.IRBuilder, strip: Int64, rows: Operand, height: Int64) -> None:
    """Write `BLOCK` columns of bytes to `strip`, as a vector each. `BLOCK <= height <= VECTOR`."""
    vectors = []
    for addresses in zip(*_locate_rows(builder, rows, height), strict=True):
        parts = [load(builder, address, ir.VectorType(I8, BLOCK)) for address in addresses]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, *pair, range(2 * pair[0].type.count)) for pair in pairs]
        vectors += parts
    for column, vector in enumerate(_transpose(builder, vectors)):
        store(builder, builder.add(strip, I64(column * VECTOR)), vector)


@emits()
def scatter_columns(builder: ir.IRBuilder, strip: Int64, rows: Operand, height: Int64) -> None:
    """The inverse of `gather_columns`."""
    columns = [builder.add(strip, I64(column * VECTOR)) for column in range(BLOCK)]
    vectors = [load(builder, column, ir.VectorType(I8, VECTOR)) for column in columns]
    vectors = _transpose(builder, vectors)
    for number, addresses in enumerate(_locate_rows(builder, rows, height)):
        block = range(number * BLOCK, (number + 1) * BLOCK)
        for vector, address in zip(vectors, addresses, strict=True):
            store(builder, address, shuffle(builder, vector, vector, block))
