"""Memory for batches. A buffer is used again only once nothing refers to it."""

import ctypes
import math
import mmap
import os
import threading
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import torch

_SMALLEST = 1 << 16
_MFD_CLOEXEC = 1


class Buffers:
    """Lends out blocks of private memory, keeping returned ones so that their pages stay warm.

    Block sizes are powers of two. That wastes only addresses: untouched pages cost nothing.
    """

    def __init__(self, most_spare: int) -> None:
        self._most_spare = most_spare  # For each size.
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)
        self._process = os.getpid()

    def take_bytes(self, size: int) -> np.ndarray:
        capacity = max(1 << (size - 1).bit_length(), _SMALLEST)
        try:
            block = self._spare[capacity].pop()
        except IndexError:
            block = self._make_block(capacity)
        # Every view, slice and tensor made from the lease keeps this very object alive.
        lease = np.frombuffer(self._expose(block, capacity), np.uint8, size)
        weakref.finalize(lease, self._give_back, block, capacity).atexit = False
        return lease

    def take(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return an uninitialised array or, for one of torch's types, tensor."""
        is_torch = isinstance(dtype, torch.dtype)
        size = math.prod(shape) * (dtype if is_torch else np.dtype(dtype)).itemsize
        if size == 0 or (not is_torch and np.dtype(dtype).hasobject):
            return torch.empty(shape, dtype=dtype) if is_torch else np.empty(shape, dtype)
        lease = self.take_bytes(size)
        return (torch.from_numpy(lease) if is_torch else lease).view(dtype).reshape(shape)

    def close(self) -> None:
        """Free the spare blocks, and each of the others as it comes back."""
        self._most_spare = 0
        for capacity, blocks in list(self._spare.items()):
            while blocks:
                self._discard(blocks.pop(), capacity)

    def _give_back(self, block: Any, capacity: int) -> None:
        # The garbage collector may call this on any thread at any time, so it takes no lock.
        if len(self._spare[capacity]) < self._most_spare:
            self._spare[capacity].append(block)
        elif os.getpid() == self._process:  # A forked child must not free its parent's pages.
            self._discard(block, capacity)

    def _make_block(self, capacity: int) -> Any:
        return np.empty(capacity, np.uint8)

    def _expose(self, block: Any, capacity: int) -> memoryview:
        return memoryview(block)

    def _discard(self, block: Any, capacity: int) -> None:
        pass


def _create_memory_file() -> int:
    """`os.memfd_create`, which Pythons built against an old libc lack."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ffcv-bridge", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "Cannot create the memory that workers share")
    return descriptor


class SharedBuffers(Buffers):
    """Lends out blocks of one growing, sparse memory file that workers map too.

    The file has no name: it is not limited by the size of /dev/shm, and cannot outlive its users.
    A block is its offset in the file.
    """

    def __init__(self, most_spare: int) -> None:
        super().__init__(most_spare)
        self.descriptor = _create_memory_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._maps: list[tuple[mmap.mmap, range]] = []  # Each covers the file as it then was.
        self._cold: defaultdict[int, list[int]] = defaultdict(list)
        self._used = 0
        self._lock = threading.Lock()

    def find_offset(self, address: int) -> int | None:
        """Return the place in the file of an address in one of our blocks."""
        return next((address - span.start for _, span in self._maps if address in span), None)

    def _make_block(self, capacity: int) -> int:
        with self._lock:
            if self._cold[capacity]:
                return self._cold[capacity].pop()
            offset, self._used = self._used, self._used + capacity
            if not self._maps or self._used > len(self._maps[-1][1]):
                size = max(4 * self._used, 1 << 30)
                os.ftruncate(self.descriptor, size)
                mapping = mmap.mmap(self.descriptor, size)
                start = np.frombuffer(mapping, np.uint8).ctypes.data
                self._maps.append((mapping, range(start, start + size)))
            return offset

    def _find_map(self, end: int) -> mmap.mmap:
        return next(mapping for mapping, span in self._maps if end <= len(span))

    def _expose(self, block: int, capacity: int) -> memoryview:
        return memoryview(self._find_map(block + capacity))[block : block + capacity]

    def _discard(self, block: int, capacity: int) -> None:
        self._find_map(block + capacity).madvise(mmap.MADV_REMOVE, block, capacity)
        self._cold[capacity].append(block)
