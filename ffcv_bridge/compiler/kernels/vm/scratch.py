"""Scratch memory for kernels: a few slots per thread, each growing to its largest request."""

import ctypes
import math
import threading
import time
import weakref

import numpy as np
from numba import types

from ffcv_bridge.compiler.kernels.vm.arguments import Integers
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import call, pointer
from ffcv_bridge.compiler.kernels.vm.jit import helper

# Slots 0 and 1 are the canvases: ping-pong buffers that alternately hold the current image.
KEPT = 2  # The image that several results start from.
MIXTURE = 3  # The versions of the image that are to be blended.
REGISTERS = 4  # The values of an expression's terms.
BETWEEN_PASSES = 5  # An unfinished image, or a table that one kernel leaves for the next.
_ALLOCATOR = 6
_FIRST_TEMPORARY = 7  # The remaining slots are for `allocate`.
_SLOTS = 15
# Tests set this to the address of `int64 (int64 *entry, int64 size)`, which then allocates every
# reservation, with a guard page after it.
guarded_allocator = 0

_CACHE_LINE = 64
_MAX_KEPT_BYTES = 32 << 20
_MAX_BUSY_BYTES = 128 << 20
_REGROWTH_SECONDS = 1
_BUSY_SECONDS = 10
_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_thread = threading.local()


def find_scratch() -> int:
    """Return the address of the calling thread's table of (address, capacity) pairs."""
    if not hasattr(_thread, "view"):
        table = np.zeros((_SLOTS, 2), np.int64)
        table[_ALLOCATOR, 0] = guarded_allocator
        _thread.view = table.view()
        _thread.address = table.ctypes.data
        _thread.trimmed_at = _thread.busy_until = -math.inf
        weakref.finalize(_thread.view, _release, table, 0).atexit = False
    return _thread.address


def trim_scratch() -> None:
    """Free the calling thread's large slots, so that one huge image does not pin memory.

    Slots that grow again at once are then kept for a while: a dataset of 12-megapixel photos would
    otherwise spend a fifth of its time on page faults.
    """
    if max(_thread.view[:, 1].tolist()) <= _MAX_KEPT_BYTES:
        return
    now = time.monotonic()
    if now > _thread.busy_until:
        if now < _thread.trimmed_at + _REGROWTH_SECONDS:
            _thread.busy_until = now + _BUSY_SECONDS
        _thread.trimmed_at = now
    _release(_thread.view, _MAX_BUSY_BYTES if now < _thread.busy_until else _MAX_KEPT_BYTES)


def _release(table: np.ndarray, max_kept: int) -> None:
    for slot, (address, capacity) in enumerate(table.tolist()):
        if capacity > max_kept:
            table[slot] = 0
            ctypes.CDLL(None).free(ctypes.c_void_p(address))


@helper
def needs_trimming(table: int) -> bool:
    largest = 0
    for slot in range(_SLOTS):
        largest = max(largest, pointer(table, np.int64)[2 * slot + 1])
    return largest > _MAX_KEPT_BYTES


@helper
def find_entry(frame: Frame, slot: int) -> Integers:
    return pointer(frame.scratch + 16 * slot, np.int64)


@helper
def locate(frame: Frame, slot: int) -> int:
    """Return the address that `reserve` last returned for `slot`."""
    return (find_entry(frame, slot)[0] + _CACHE_LINE - 1) // _CACHE_LINE * _CACHE_LINE


@helper
def reserve(frame: Frame, slot: int, size: int) -> int:
    """Return the address of `size` uninitialised bytes in `slot`. Raises `MemoryError`.

    Vector accesses may overrun the end: two more cache lines can be read and written.
    """
    entry = find_entry(frame, slot)
    allocator = find_entry(frame, _ALLOCATOR)[0]
    if allocator != 0:
        call(allocator, (frame.scratch + 16 * slot, size + 2 * _CACHE_LINE))
    elif entry[1] < size + 3 * _CACHE_LINE:
        _free(entry[0])
        capacity = size + size // 4 + 3 * _CACHE_LINE
        entry[0] = _malloc(capacity)
        entry[1] = capacity if entry[0] else 0
        if not entry[0]:
            raise MemoryError
    return locate(frame, slot)


@helper
def allocate(frame: Frame, size: int) -> int:
    """Reserve `size` bytes that last until the kernel returns. A kernel may do so eight times."""
    slot = _FIRST_TEMPORARY + frame.allocations
    if slot == _SLOTS:
        raise MemoryError
    frame.allocations += 1
    return reserve(frame, slot, size)


@helper
def reserve_canvas(frame: Frame, size: int) -> int:
    """Reserve the canvas that does not hold the current image."""
    frame.canvas = 1 - frame.canvas
    return reserve(frame, frame.canvas, size)
