"""Calls the functions of `jpeg.h` from Python. They run without the GIL."""

import ctypes

import numpy as np

from ffcv_bridge.compiler.kernels.jpeg import _jpeg

_INT = ctypes.c_int64
_BYTES = ctypes.c_char_p
_ADDRESS = ctypes.c_void_p
_decode = ctypes.CFUNCTYPE(_INT, _BYTES, *[_INT] * 8, _ADDRESS, _BYTES, _BYTES, _INT)(_jpeg.DECODE)
_find_points = ctypes.CFUNCTYPE(_INT, _BYTES, *[_INT] * 3, _ADDRESS, _INT)(_jpeg.FIND_SEEK_POINTS)
_checksum_each = ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, _INT, _ADDRESS)(_jpeg.CHECKSUM)


def decode_rows(
    content: bytes,
    height: int,
    width: int,
    rows: int,
    seek_table: bytes = b"",
    strict: bool = False,
) -> np.ndarray:
    """Return a JPEG's first `rows` as RGB. Raises `ValueError` if any part of it is damaged.

    With `strict`, so does a harmless warning about its header.
    """
    pixels = np.empty((rows, width, 3), np.uint8)
    message = ctypes.create_string_buffer(_jpeg.MESSAGE_SIZE)
    request = 0, rows, 0, width, _jpeg.VERIFY, pixels.ctypes.data, message
    status = _decode(content, len(content), height, width, *request, seek_table, len(seek_table))
    if status < 0 or (strict and message.value):
        raise ValueError(message.value.decode())
    return pixels


def make_seek_table(content: bytes, height: int, width: int, capacity: int) -> bytes:
    """Return a table of at most `capacity` bytes. It is empty unless the JPEG is undamaged."""
    table = np.empty(max(capacity, 0), np.uint8)
    size = _find_points(content, len(content), height, width, table.ctypes.data, len(table))
    return table[:size].tobytes()


def compute_checksums(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the XXH64 of each range of memory."""
    addresses, sizes = (np.ascontiguousarray(array, np.int64) for array in (addresses, sizes))
    checksums = np.empty(len(sizes), np.uint64)
    _checksum_each(addresses.ctypes.data, sizes.ctypes.data, len(sizes), checksums.ctypes.data)
    return checksums


def compute_checksum(content: bytes) -> int:
    address = _BYTES(content)
    size = _INT(len(content))
    checksum = ctypes.c_uint64()
    _checksum_each(ctypes.byref(address), ctypes.byref(size), 1, ctypes.byref(checksum))
    return checksum.value
