"""Reads the chunks of PNG files. It accepts only files that Pillow is certain to read alike.

A chunk is the length of its content, its name, its content, and a CRC of the name and content.
"""

from typing import Any

import numpy as np

from ffcv_bridge.kernels.png.inflating import LOW_WORD
from ffcv_bridge.kernels.vm.frame import Status
from ffcv_bridge.kernels.vm.intrinsics import call, copy_bytes, pointer
from ffcv_bridge.kernels.vm.jit import helper

SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The int64 fields of a file's record. The caller sets the first three.
FILE, FILE_SIZE, OUT = range(3)
IS_VALID, HEIGHT, WIDTH, DEPTH, COLOUR_TYPE, CHANNELS, ROW_SIZE = range(3, 10)
DATA, DATA_SIZE, PALETTE, PALETTE_SIZE, HAS_METADATA, FIELDS = range(10, 16)

GREY, RGB, INDEXED, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6  # The colour types.

_IHDR, _PLTE, _IDAT, _IEND = map(int.from_bytes, (b"IHDR", b"PLTE", b"IDAT", b"IEND"))
_GAMA, _CHRM, _SRGB, _PHYS = map(int.from_bytes, (b"gAMA", b"cHRM", b"sRGB", b"pHYs"))
_TIME, _BKGD, _SBIT = map(int.from_bytes, (b"tIME", b"bKGD", b"sBIT"))
_TRNS, _TEXT = map(int.from_bytes, (b"tRNS", b"tEXt"))
_FIRST_CHUNK, _FRAMING, _IHDR_SIZE = len(SIGNATURE), 12, 13
_MAX_METADATA_BYTES = 1 << 16  # Pillow has a limit on text, far above this.
_MAX_INFLATION = 1032  # Deflate's highest ratio, so a file cannot claim more memory than that.
_CAPITAL_A, _CAPITAL_Z = b"AZ"


@helper
def _read_word(address: int) -> int:
    word: Any = 0
    for i in range(4):
        word = word << 8 | np.int64(pointer(address, np.uint8)[i])
    return word


@helper
def _read_header(record: Any, content: int, max_pixels: int) -> bool:
    """Accept no interlacing, and 16 bits only for grey: Pillow reduces deeper colour."""
    values = pointer(content, np.uint8)
    width, height = _read_word(content), _read_word(content + 4)
    depth, colour_type = np.int64(values[8]), np.int64(values[9])
    if (
        values[10]
        or values[11]
        or values[12]
        or not height
        or not 0 < width <= max_pixels // height
    ):
        return False
    channels, is_known = 1, depth == 8
    if colour_type in (GREY, INDEXED):
        is_known |= depth in (1, 2, 4) or (depth == 16 and colour_type == GREY)
    elif colour_type in (GREY_ALPHA, RGB, RGBA):
        channels = 2 if colour_type == GREY_ALPHA else 3 if colour_type == RGB else 4
    else:
        return False
    record[HEIGHT], record[WIDTH], record[CHANNELS] = height, width, channels
    record[DEPTH], record[COLOUR_TYPE] = depth, colour_type
    record[ROW_SIZE] = (width * channels * depth + 7) // 8
    return is_known


@helper
def _is_harmless(name: int, content: int, length: int, colour_type: int) -> bool:
    """Whether Pillow reads this metadata without an error, and with no effect on pixels."""
    if name == _TEXT:  # Pillow mixes keywords with its own settings, which are in lower case.
        return length > 0 and _CAPITAL_A <= pointer(content, np.uint8)[0] <= _CAPITAL_Z
    if name == _TRNS:
        return colour_type == INDEXED or length == (6 if colour_type == RGB else 2)
    expected = 4 if name == _GAMA else 32 if name == _CHRM else 1 if name == _SRGB else -1
    return length == (9 if name == _PHYS else expected) or name in (_TIME, _BKGD, _SBIT)


@helper
def _read_chunks(record: Any, crc32: int, max_pixels: int) -> bool:
    first, end = record[FILE] + _FIRST_CHUNK, record[FILE] + record[FILE_SIZE]
    chunk, previous, metadata_bytes = first, 0, 0
    while end - chunk >= _FRAMING:
        length, name, content = _read_word(chunk), _read_word(chunk + 4), chunk + 8
        if length > end - chunk - _FRAMING or (name == _IHDR) != (chunk == first):
            return False
        if name == _IDAT:  # As in Pillow, the zlib stream's own checksum vouches for these.
            is_valid = previous == _IDAT or not record[DATA]
            record[DATA] = record[DATA] or chunk
            record[DATA_SIZE] += length
        elif length > _MAX_METADATA_BYTES - metadata_bytes or (
            call(crc32, (0, chunk + 4, length + 4)) & LOW_WORD != _read_word(content + length)
        ):
            return False
        elif name == _IHDR:
            is_valid = length == _IHDR_SIZE and _read_header(record, content, max_pixels)
        elif name == _PLTE:
            is_valid = not (record[PALETTE] or record[DATA] or length % 3) and 0 < length <= 768
            record[PALETTE], record[PALETTE_SIZE] = content, length
        elif name == _IEND:
            fits = record[HEIGHT] * (record[ROW_SIZE] + 1) <= _MAX_INFLATION * record[DATA_SIZE]
            return fits and (record[PALETTE] != 0 or record[COLOUR_TYPE] != INDEXED)
        else:
            is_valid = _is_harmless(name, content, length, record[COLOUR_TYPE])
            record[HAS_METADATA], metadata_bytes = 1, metadata_bytes + length
        if not is_valid:
            return False
        chunk, previous = chunk + _FRAMING + length, name
    return False


def read_chunks(records: int, count: int, crc32: int, max_pixels: int) -> int:
    """Complete the zeroed records of files that start with `SIGNATURE`."""
    for number in range(count):
        record = pointer(records + 8 * FIELDS * number, np.int64)
        record[IS_VALID] = _read_chunks(record, crc32, max_pixels)
    return Status.OK


@helper
def join_data(record: Any, out: int) -> None:
    """Copy a valid file's zlib stream, which may be split among consecutive chunks, to `out`."""
    chunk, done = record[DATA], 0
    while done < record[DATA_SIZE]:
        length = min(_read_word(chunk), record[DATA_SIZE] - done)
        copy_bytes(out + done, chunk + 8, length)
        chunk, done = chunk + _FRAMING + length, done + length
