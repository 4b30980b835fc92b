"""Compiled loops over the file's bytes, which run without the GIL."""

import os

import numpy as np
from numba import types

from ffcv_bridge.kernels.vm.frame import Status
from ffcv_bridge.kernels.vm.intrinsics import copy_bytes, pointer
from ffcv_bridge.kernels.vm.jit import call_function

_WILL_NEED = os.POSIX_FADV_WILLNEED
_ADVICE_BYTES = 1 << 17  # Linux caps each posix_fadvise call at its read-ahead size.
_advise = types.ExternalFunction(
    "posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32)
)


def gather_rows(out: int, row_size: int, sources: int, sizes: int, count: int) -> int:
    """Copy `count` byte ranges, given as int64 addresses and sizes, to zero-padded rows."""
    for i in range(count):
        row, size = out + i * row_size, pointer(sizes, np.int64)[i]
        copy_bytes(row, pointer(sources, np.int64)[i], size)
        for position in range(size, row_size):
            pointer(row, np.uint8)[position] = 0
    return Status.OK


def prefetch(descriptor: int, offsets: np.ndarray, sizes: np.ndarray) -> None:
    """Have Linux start reading ranges of a file, given as contiguous int64 arrays."""
    call_function(advise_reads, descriptor, offsets.ctypes.data, sizes.ctypes.data, len(sizes))


def advise_reads(descriptor: int, offsets: int, sizes: int, count: int) -> int:
    for i in range(count):
        start = pointer(offsets, np.int64)[i]
        stop = start + pointer(sizes, np.int64)[i]
        for offset in range(start, stop, _ADVICE_BYTES):
            _advise(descriptor, offset, min(stop - offset, _ADVICE_BYTES), _WILL_NEED)
    return Status.OK
