"""`--guard-pages`: a kernel that reads or writes past the end of a buffer crashes at once.

Each scratch reservation and each private batch buffer then ends at a page that cannot be accessed.
"""

import ctypes
import mmap

import numpy as np

from ffcv_bridge.compiler.codegen import executable
from ffcv_bridge.compiler.kernels.vm import scratch
from ffcv_bridge.loading.workers.buffers import Buffers, SharedBuffers

# The other tests depend on buffers' addresses and reuse, so they run without guard pages.
TESTS = ("test_kernel_", "test_joint_", "test_views", "test_partly", "test_random_p")

_LINE = 64
_reservations = {}  # By address.


def allocate(size):
    """Return `size` bytes with a guard page right after them, and one before their first page."""
    length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, length + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    array = np.frombuffer(memory, np.uint8, size, mmap.PAGESIZE + length - size)
    end = array.ctypes.data + size
    for guard in (end - length - mmap.PAGESIZE, end):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0
    return array


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)
def _reserve(entry, size):
    _reservations.pop(entry[0], None)
    array = allocate(-(-size // _LINE) * _LINE)
    entry[0], entry[1] = array.ctypes.data, len(array)
    _reservations[entry[0]] = array
    return 0


def _release(table, largest_kept):
    for address, capacity in table.tolist() if not largest_kept else ():
        if capacity:
            del _reservations[address]


def install():
    """Call this before any kernel runs. Buffers that are shared with workers are not guarded."""
    scratch.guarded_allocator = ctypes.cast(_reserve, ctypes.c_void_p).value
    scratch._release = _release
    executable.allocate_bytes = allocate
    SharedBuffers.take_bytes = Buffers.take_bytes
    Buffers.take_bytes = lambda _, size: allocate(size)
