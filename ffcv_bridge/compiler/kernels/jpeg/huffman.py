"""Parses the Huffman codes of a JPEG scan without decoding pixels, to find where its data ends.

libjpeg does not report that position, and it accepts codes that no encoder writes. This module is
used only for files that libjpeg has rejected or cannot check.
"""

import numpy as np

from ffcv_bridge.compiler.kernels.vm.arguments import Integers
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import helper

# Zero bytes that must follow the data. Bounds are checked after each block, which is shorter.
GUARD_BYTES = 512

# Indices into a cursor, an int64 array. The first three entries advance; the others are settings.
POSITION, BLOCK, FAULTS, BIT_COUNT, FIRST, LAST, IS_REFINEMENT, BLOCKS_PER_MCU = range(8)
CURSOR_SIZE = 8

# A table maps this many bits to the uint16 `length << 8 | symbol`, or to 0 for an invalid code.
TABLE_BITS = 16


def walk_blocks(
    data_address: int, cursor_address: int, stop: int, layout_address: int, nonzero_address: int
) -> int:
    """Advance the cursor to block number `stop`, or until it has passed the end of the data.

    Args:
        data_address: One restart interval, without its byte stuffing.
        cursor_address: See `POSITION`. Each code that no encoder writes adds to `FAULTS`.
        stop: A block number, counted from the start of the scan.
        layout_address: For each block of an MCU, the int64 addresses of its DC and AC tables.
        nonzero_address: For each block, an int64 with a bit for each coefficient that is known not
            to be zero. Only the AC scans of a progressive JPEG use it; otherwise it is 0.
    """
    data = pointer(data_address, np.uint8)
    cursor = pointer(cursor_address, np.int64)
    layout = pointer(layout_address, np.int64)
    nonzero = pointer(nonzero_address, np.int64)
    empty_blocks = 0
    while cursor[BLOCK] < stop and cursor[POSITION] <= cursor[BIT_COUNT]:
        entry = 2 * (cursor[BLOCK] % cursor[BLOCKS_PER_MCU])
        dc_table = pointer(layout[entry], np.uint16)
        ac_table = pointer(layout[entry + 1], np.uint16)
        if cursor[FIRST] == 0 and cursor[IS_REFINEMENT]:
            cursor[POSITION] += 1
        elif cursor[FIRST] == 0:
            size = _read_symbol(data, cursor, dc_table)
            cursor[POSITION] += size & 15  # Size 16 is lossless JPEG's, and has no further bits.
        if cursor[LAST] > 0:
            known = nonzero[cursor[BLOCK]] if nonzero_address else 0
            known, empty_blocks = _walk_ac(data, cursor, ac_table, known, empty_blocks)
            if nonzero_address:
                nonzero[cursor[BLOCK]] = known
        cursor[BLOCK] += 1
    cursor[FAULTS] += empty_blocks > 0
    return 0


@helper
def _walk_ac(
    data: Integers, cursor: Integers, table: Integers, known: int, empty_blocks: int
) -> tuple[int, int]:
    """Skip one block's AC coefficients. `empty_blocks` is what remains of an end-of-band run."""
    index = max(cursor[FIRST], 1)
    last = cursor[LAST]
    is_refinement = cursor[IS_REFINEMENT]
    while index <= last and not empty_blocks:
        symbol = _read_symbol(data, cursor, table)
        zeros = symbol >> 4
        size = symbol & 15
        if size == 0 and zeros < 15:
            empty_blocks = 1
            if cursor[FIRST] > 0:
                empty_blocks = (1 << zeros) + (_peek(data, cursor) >> (TABLE_BITS - zeros))
                cursor[POSITION] += zeros
            break
        cursor[POSITION] += size
        if is_refinement:  # Each known nonzero coefficient that is skipped has a correction bit.
            while index <= last and (zeros or known >> index & 1):
                cursor[POSITION] += known >> index & 1
                zeros -= 1 - (known >> index & 1)
                index += 1
        else:
            index += zeros
        if index > last:
            cursor[FAULTS] += 1
        elif size:
            known |= 1 << index
        index += 1
    if empty_blocks and is_refinement:
        for rest in range(index, last + 1):
            cursor[POSITION] += known >> rest & 1
    return known, max(empty_blocks - 1, 0)


@helper
def _read_symbol(data: Integers, cursor: Integers, table: Integers) -> int:
    entry = int(table[_peek(data, cursor)])
    if entry == 0:
        cursor[FAULTS] += 1
        cursor[POSITION] += TABLE_BITS
        return 0
    cursor[POSITION] += entry >> 8
    return entry & 255


@helper
def _peek(data: Integers, cursor: Integers) -> int:
    """Return the next `TABLE_BITS` bits."""
    byte = cursor[POSITION] >> 3
    bit = cursor[POSITION] & 7
    window = data[byte] * 65536 + data[byte + 1] * 256 + data[byte + 2]
    return window >> (8 - bit) & 0xFFFF
