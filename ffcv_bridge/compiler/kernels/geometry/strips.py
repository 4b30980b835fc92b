"""Vector intrinsics for resizing uint8 images: weighted sums of rows, and transposition.

x86 shuffles cheaply only within each 16-byte block of a vector. So every shuffle here stays within
blocks, and a wider vector just does the work of more blocks at once.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.types import Type

from ffcv_bridge.compiler.kernels.vm.intrinsics import (
    Operand,
    Overload,
    emit,
    intrinsic,
    literal_intrinsic,
    point,
    shuffle,
    splat,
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
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))


def _interleave(builder: ir.IRBuilder, first: Operand, second: Operand) -> list[Operand]:
    """Interleave two vectors of bytes: the lower half of each block, and then the upper half."""
    count = first.type.count
    order = [at + i // 2 + i % 2 * count for at in range(0, count, BLOCK) for i in range(BLOCK)]
    return [shuffle(builder, first, second, [lane + half for lane in order]) for half in (0, 8)]


def _call_x86(builder: ir.IRBuilder, name: str, result: ir.Type, *vectors: Operand) -> Operand:
    signature = ir.FunctionType(result, [vector.type for vector in vectors])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}")
    return builder.call(function, vectors)


def _pack(builder: ir.IRBuilder, first: Operand, second: Operand) -> Operand:
    """Clip two vectors of int32 to int16, or of int16 to uint8. A block gets one block of each."""
    count = first.type.count
    bits = first.type.element.width
    result = ir.VectorType(ir.IntType(bits // 2), 2 * count)
    size = 8 * BLOCK // bits
    if "+sse2" in _FEATURES:
        name = _X86[count * bits // 8][1 if bits == 32 else 2]
        return _call_x86(builder, name, result, first, second)
    order = [
        at + base + i for at in range(0, count, size) for base in (0, count) for i in range(size)
    ]
    values = shuffle(builder, first, second, order)
    for comparison, value in zip("<>", (-32768, 32767) if bits == 32 else (0, 255), strict=True):
        limit = values.type([value] * 2 * count)
        values = builder.select(builder.icmp_signed(comparison, values, limit), limit, values)
    return builder.trunc(values, result)


def _multiply_pairs(builder: ir.IRBuilder, first: Operand, second: Operand) -> Operand:
    """Return the dot product of each pair of int16s, in the type of `second`."""
    count = 2 * second.type.count
    factors = [builder.bitcast(operand, ir.VectorType(_I16, count)) for operand in (first, second)]
    if "+sse2" in _FEATURES:
        return _call_x86(builder, _X86[2 * count][0], second.type, *factors)
    products = builder.mul(
        *(builder.sext(factor, ir.VectorType(_I32, count)) for factor in factors)
    )
    return builder.add(*(shuffle(builder, products, products, range(i, count, 2)) for i in (0, 1)))


def _sum_rows(
    builder: ir.IRBuilder, width: int, place: Operand, taps: Operand, halves: int
) -> list[Operand]:
    """Return four vectors of int32 sums, using the lower half of each weight, or both halves."""
    narrow, wide = ir.VectorType(_I8, width), ir.VectorType(_I32, width // 4)
    sums = [
        [cgutils.alloca_once_value(builder, wide(None)) for _ in range(4)] for _ in range(halves)
    ]
    source, stride = cgutils.unpack_tuple(builder, place)
    count = builder.sext(builder.load(taps), _I64)
    with cgutils.for_range_slice(builder, _I64(0), count, _I64(2)) as (tap, _):
        # An odd count's last row is read twice, the second time with a weight of zero.
        has_next = builder.icmp_signed("<", builder.add(tap, _I64(1)), count)
        first = builder.add(source, builder.mul(tap, stride))
        second = builder.add(first, builder.select(has_next, stride, _I64(0)))
        rows = [
            builder.load(point(builder, operand, narrow), align=1) for operand in (first, second)
        ]
        pairs = _interleave(builder, *rows)
        pairs = [vector for pair in pairs for vector in _interleave(builder, pair, narrow(None))]
        for half, totals in enumerate(sums):
            weights = builder.load(builder.gep(taps, [builder.add(tap, _I64(1 + half))]))
            for total, values in zip(totals, pairs, strict=True):
                products = _multiply_pairs(builder, values, splat(builder, weights, wide.count))
                builder.store(builder.add(builder.load(total), products), total)
    lower, *upper = ([builder.load(total) for total in totals] for totals in sums)
    for totals in upper:
        shifted = [builder.shl(total, wide([16] * wide.count)) for total in totals]
        lower = list(map(builder.add, lower, shifted))
    return lower


@literal_intrinsic
def weigh_rows(
    typing_context: object, size: Type, out: Type, rows: Type, taps: Type, bits: Type, is_wide: Type
) -> Overload | None:
    """Write the weighted sum of rows of `size` bytes to `out`. `rows` is an address and a stride.

    `taps` is the address of the count in an entry from `build_taps`. Unless `is_wide`, each weight
    fits an int16. Rounding: weights have `bits` fractional bits; the sum is rounded half up.
    """
    if not isinstance(size, types.IntegerLiteral):
        return None
    width = size.literal_value

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        _, out, rows, taps, bits, is_wide = arguments
        taps = point(builder, taps, _I32)
        bits = builder.trunc(bits, _I32)
        half = builder.lshr(builder.shl(_I32(1), bits), _I32(1))
        half, bits = (splat(builder, scalar, width // 4) for scalar in (half, bits))
        with builder.if_else(is_wide) as branches:
            for branch, halves in zip(branches, (2, 1), strict=True):
                with branch:
                    sums = _sum_rows(builder, width, rows, taps, halves)
                    sums = [builder.ashr(builder.add(total, half), bits) for total in sums]
                    result = _pack(builder, _pack(builder, *sums[:2]), _pack(builder, *sums[2:]))
                    builder.store(result, point(builder, out, result.type), align=1)

    return types.void(size, types.int64, rows, types.int64, types.int64, types.boolean), emit(
        generate
    )


def _transpose(builder: ir.IRBuilder, vectors: list[Operand]) -> list[Operand]:
    """Transpose each square of bytes that one block of all the `BLOCK` vectors forms."""
    half = BLOCK // 2
    for _ in range(BLOCK.bit_length() - 1):  # A round moves one bit of the row into the column.
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [vector for pair in pairs for vector in _interleave(builder, *pair)]
    return vectors


def _locate_rows(builder: ir.IRBuilder, rows: Operand, height: Operand) -> list[list[Operand]]:
    """Return pointers to the rows of each square. Squares overlap so as not to exceed `height`."""
    address, stride = cgutils.unpack_tuple(builder, rows)
    last = builder.sub(height, _I64(BLOCK))
    squares = []
    for top in map(_I64, range(0, VECTOR, BLOCK)):
        top = builder.select(builder.icmp_signed("<", top, last), top, last)
        offsets = [builder.mul(builder.add(top, _I64(row)), stride) for row in range(BLOCK)]
        addresses = [builder.add(address, offset) for offset in offsets]
        squares.append([point(builder, start, ir.VectorType(_I8, BLOCK)) for start in addresses])
    return squares


def _locate_vectors(builder: ir.IRBuilder, strip: Operand) -> list[Operand]:
    first = point(builder, strip, ir.VectorType(_I8, VECTOR))
    return [builder.gep(first, [_I64(column)]) for column in range(BLOCK)]


@intrinsic
def gather_columns(typing_context: object, strip: Type, rows: Type, height: Type) -> Overload:
    """Write `BLOCK` columns of bytes to `strip`, as a vector each. `BLOCK <= height <= VECTOR`."""

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        vectors = []
        for places in zip(*_locate_rows(builder, *arguments[1:]), strict=True):
            parts = [builder.load(place, align=1) for place in places]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [shuffle(builder, *pair, range(2 * pair[0].type.count)) for pair in pairs]
            vectors += parts
        columns = _locate_vectors(builder, arguments[0])
        for vector, place in zip(_transpose(builder, vectors), columns, strict=True):
            builder.store(vector, place, align=1)

    return types.void(types.int64, rows, types.int64), emit(generate)


@intrinsic
def scatter_columns(typing_context: object, strip: Type, rows: Type, height: Type) -> Overload:
    """The inverse of `gather_columns`."""

    def generate(builder: ir.IRBuilder, arguments: Sequence[Operand]) -> None:
        vectors = [builder.load(place, align=1) for place in _locate_vectors(builder, arguments[0])]
        vectors = _transpose(builder, vectors)
        for number, places in enumerate(_locate_rows(builder, *arguments[1:])):
            block = range(number * BLOCK, (number + 1) * BLOCK)
            for vector, place in zip(vectors, places, strict=True):
                builder.store(shuffle(builder, vector, vector, block), place, align=1)

    return types.void(types.int64, rows, types.int64), emit(generate)
