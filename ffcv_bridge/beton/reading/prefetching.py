"""Has Linux start reading the parts of a file that the next batch needs."""

import os
import resource
from collections.abc import Callable

import numpy as np
from numba import types

from ffcv_bridge.compiler.kernels.vm.frame import Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import call_function

_PROBES = 8
_CALLS_AFTER_MISS = 64
_MAX_UNPROBED_CALLS = 7
_WILL_NEED = os.POSIX_FADV_WILLNEED
_ADVICE_BYTES = 1 << 17  # Linux caps each posix_fadvise call at its read-ahead size.
_advise = types.ExternalFunction(
    "posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32)
)


class Prefetcher:
    """Advice takes a system call for each range, so none is given while the file seems cached.

    A few ranges of each call are probed. One miss turns the advice on for many calls, so that a
    file that is mostly cached gets it too. The longer no probe misses, the fewer calls are probed.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._advised_calls = 0
        self._unprobed_calls = 0
        self._hits = 0

    def __call__(self, find_ranges: Callable[[], tuple[np.ndarray, np.ndarray]]) -> None:
        """`find_ranges` returns offsets and sizes, as contiguous int64 arrays."""
        if self._unprobed_calls > 0:
            self._unprobed_calls -= 1
            return
        offsets, sizes = find_ranges()
        if not len(sizes):
            return
        if self._advised_calls <= 0:
            probed = slice(None, None, len(sizes) // _PROBES + 1)
            if self._are_cached((offsets[probed] + sizes[probed] // 2).tolist()):
                self._hits += 1
                self._unprobed_calls = min(self._hits // 2, _MAX_UNPROBED_CALLS)
                return
            self._advised_calls = _CALLS_AFTER_MISS
            self._hits = 0
        self._advised_calls -= 1
        ranges = offsets.ctypes.data, sizes.ctypes.data, len(sizes)
        call_function(advise_reads, self._descriptor, *ranges)

    def _are_cached(self, offsets: list[int]) -> bool:
        """A probe that misses starts a read, and succeeds too if that read ends at once."""
        if not hasattr(os, "RWF_NOWAIT"):  # Conda's Pythons are built against an old libc.
            return False
        byte = [bytearray(1)]
        before = _count_blocks_read()
        try:
            found = all(
                os.preadv(self._descriptor, byte, offset, os.RWF_NOWAIT) for offset in offsets
            )
        except OSError:  # The read would block, or the file system cannot tell.
            return False
        return found and _count_blocks_read() == before


def _count_blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def advise_reads(descriptor: int, offsets: int, sizes: int, count: int) -> int:
    for i in range(count):
        start = pointer(offsets, np.int64)[i]
        stop = start + pointer(sizes, np.int64)[i]
        for offset in range(start, stop, _ADVICE_BYTES):
            _advise(descriptor, offset, min(stop - offset, _ADVICE_BYTES), _WILL_NEED)
    return Status.OK
