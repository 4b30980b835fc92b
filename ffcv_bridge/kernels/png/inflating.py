"""Finds a C library that inflates, and calls it from kernels.

libdeflate is several times as fast as zlib on masks, and usually comes with the system's OpenCV.
zlib comes with Python. Without either, PNG files are left to Pillow.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ffcv_bridge.kernels.vm.intrinsics import call, pointer
from ffcv_bridge.kernels.vm.jit import helper

LIBDEFLATE, ZLIB = "libdeflate.so.0", "libz.so.1"
LOW_WORD = 0xFFFFFFFF  # These functions return 32 bits, and the rest of the register is undefined.


class Inflater:
    """The addresses of one library's functions. Raises `OSError` if it is not installed."""

    def __init__(self, name: str) -> None:
        self._library, self._is_zlib = ctypes.CDLL(name), name == ZLIB
        self.crc32 = self._locate("crc32" if self._is_zlib else "libdeflate_crc32")
        self.inflate = self._locate("uncompress" if self._is_zlib else "libdeflate_zlib_decompress")
        if not self._is_zlib:
            self._library.libdeflate_alloc_decompressor.restype = ctypes.c_void_p

    def _locate(self, function: str) -> Any:
        return ctypes.cast(getattr(self._library, function), ctypes.c_void_p).value

    @contextmanager
    def open_state(self) -> Iterator[int]:
        """Yield the `state` for `inflate`, for use by one thread. For zlib it is 0."""
        if self._is_zlib:
            yield 0
            return
        if not (state := self._library.libdeflate_alloc_decompressor()):
            raise MemoryError
        try:
            yield state
        finally:
            self._library.libdeflate_free_decompressor(ctypes.c_void_p(state))


@cache
def find_inflater() -> Inflater | None:
    for name in (LIBDEFLATE, ZLIB):
        try:
            return Inflater(name)
        except OSError:
            continue
    return None


@helper
def inflate(
    function: int, state: int, data: int, size: int, out: int, out_size: int, word: int
) -> bool:
    """Whether a zlib stream gave exactly `out_size` bytes and its checksum. `word` is scratch."""
    if state:
        return call(function, (state, data, size, out, out_size, 0)) & LOW_WORD == 0
    written = pointer(word, np.int64)
    written[0] = out_size
    return call(function, (out, word, data, size)) & LOW_WORD == 0 and written[0] == out_size
