"""Turns the data of PNG files into pixels: inflates it, undoes each row's filter, and unpacks it.

Layout: HWC uint8, or native uint16 for 16 bits. Grey of 2 or 4 bits is stretched to 0..255, as in
Pillow. Palette indices and 1-bit values are kept as they are.
"""

from typing import Any

import numpy as np

from ffcv_bridge.kernels.png import chunks
from ffcv_bridge.kernels.png.inflating import inflate
from ffcv_bridge.kernels.vm.frame import Status
from ffcv_bridge.kernels.vm.intrinsics import copy_bytes, pointer
from ffcv_bridge.kernels.vm.jit import helper, inlined

OVERRUN = 8  # Unpacking may write this many bytes past the end of an image.

_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)  # The filters.
_TABLE_SIZE = 256 * 8
_RUN = 32  # Paeth's filter is skipped over this many unchanged bytes at a time.


def count_scratch_bytes(records: np.ndarray) -> int:
    """Scratch holds a table, a row of zeros, the rows with their filters, and the zlib stream."""
    rows = (records[:, chunks.HEIGHT] + 1) * (records[:, chunks.ROW_SIZE] + 1)
    return _TABLE_SIZE + int((rows + records[:, chunks.DATA_SIZE]).max())


@inlined
def _predict(left: Any, above: Any, corner: Any) -> int:
    """Paeth's predictor: the neighbour that is nearest to `left + above - corner`."""
    to_left, to_above = abs(above - corner), abs(left - corner)
    to_corner = abs(left + above - 2 * corner)
    nearer = above if to_above <= to_corner else corner
    return left if to_left <= min(to_above, to_corner) else nearer


@inlined
def _undo_paeth(address: int, above_address: int, size: int, step: int) -> None:
    row, above = pointer(address, np.uint8), pointer(above_address, np.uint8)
    for x in range(step):
        row[x] += above[x]
    for start in range(step, size, _RUN):
        # Once a pixel equals the one above it, so does each next one whose difference is zero.
        if start + _RUN <= size:
            changes = np.uint8(0)
            for x in range(_RUN):
                changes = np.uint8(changes | row[start + x])
            for x in range(start - step, start):
                changes = np.uint8(changes | row[x] ^ above[x])
            if not changes:
                copy_bytes(address + start, above_address + start, _RUN)
                continue
        for x in range(start, min(start + _RUN, size)):
            left, corner = np.int64(row[x - step]), np.int64(above[x - step])
            row[x] += _predict(left, np.int64(above[x]), corner)


@helper
def _undo_filter(filter: Any, address: int, above_address: int, size: int, step: int) -> None:
    """Restore a row of `size` bytes in place. A pixel takes `step` bytes, rounded up."""
    row, above = pointer(address, np.uint8), pointer(above_address, np.uint8)
    if filter == _SUB:
        for first in range(step):
            total: Any = 0
            for x in range(first, size, step):
                total += np.int64(row[x])
                row[x] = total
    elif filter == _UP:
        for x in range(size):
            row[x] += above[x]
    elif filter == _AVERAGE:
        for x in range(size):
            row[x] += (np.int64(above[x]) + (np.int64(row[x - step]) if x >= step else 0)) >> 1
    elif filter == _PAETH:
        _undo_paeth(address, above_address, size, step)


@helper
def _tabulate_bits(table: int, depth: int, is_grey: bool) -> None:
    """Write the pixels that each byte holds, at 8 bytes for each entry."""
    largest = (1 << depth) - 1
    scale = 255 // largest if is_grey and depth > 1 else 1
    for byte in range(256):
        for i in range(8 // depth):
            pointer(table, np.uint8)[8 * byte + i] = (byte >> 8 - depth * (i + 1) & largest) * scale


@helper
def _unpack(out: int, address: int, size: int, depth: int, table: int) -> None:
    row = pointer(address, np.uint8)
    if depth == 8:
        copy_bytes(out, address, size)
    elif depth == 16:
        for x in range(size // 2):
            pointer(out, np.uint16)[x] = np.int64(row[2 * x]) << 8 | np.int64(row[2 * x + 1])
    else:
        per_byte = 8 // depth
        for x in range(size):
            copy_bytes(out + x * per_byte, table + 8 * np.int64(row[x]), 8)


@helper
def _decode(record: Any, scratch: int, function: int, state: int) -> bool:
    height, size, depth = record[chunks.HEIGHT], record[chunks.ROW_SIZE], record[chunks.DEPTH]
    step, stride = (record[chunks.CHANNELS] * depth + 7) // 8, size + 1
    zeros, data_size = scratch + _TABLE_SIZE, record[chunks.DATA_SIZE]
    rows, data = zeros + stride, zeros + stride * (height + 1)
    chunks.join_data(record, data)
    if not inflate(function, state, data, data_size, rows, height * stride, scratch):
        return False
    for x in range(stride):
        pointer(zeros, np.uint8)[x] = 0
    if depth < 8:
        _tabulate_bits(scratch, depth, record[chunks.COLOUR_TYPE] == chunks.GREY)
    for y in range(height):
        row, filter = rows + y * stride + 1, np.int64(pointer(rows, np.uint8)[y * stride])
        if filter > _PAETH:
            return False
        _undo_filter(filter, row, row - stride, size, step)
        _unpack(record[chunks.OUT] + y * record[chunks.WIDTH] * step, row, size, depth, scratch)
    return True


def decode_files(records: int, count: int, scratch: int, function: int, state: int) -> int:
    """Write each valid file's pixels to its `OUT`. Clears `IS_VALID` if its data is damaged."""
    for number in range(count):
        record = pointer(records + 8 * chunks.FIELDS * number, np.int64)
        record[chunks.IS_VALID] = _decode(record, scratch, function, state)
    return Status.OK
