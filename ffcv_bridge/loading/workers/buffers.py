"""Pools of memory for batches. A buffer is reused only once nothing refers to it."""

import contextlib
import math
import mmap
import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

from ffcv_bridge.loading.workers.forks import Child, announce_forks
from ffcv_bridge.utils.errors import explain_os_error
from ffcv_bridge.utils.memory_files import create_memory_file
from ffcv_bridge.utils.undoing import Undo

_MIN_BYTES = 1 << 16
# A block this large is pooled only if it is at most twice a size that is requested a few times in
# an epoch. Otherwise one huge image would hold on to its memory for ever.
_LARGE_BYTES = 1 << 26
_MIN_REQUESTS = 3
_SEGMENT_BYTES = 1 << 28
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18
_MEMORY_REMEDY = "A smaller batch_size or batches_ahead needs less."


class _Purpose(threading.local):
    is_upload = False


_purpose = _Purpose()


@contextlib.contextmanager
def allocating_for_upload() -> Iterator[None]:
    """Give this thread blocks that may be pinned. No other request ever gets such a block."""
    with Undo() as undo:
        undo.set(_purpose, "is_upload", True)
        yield


@dataclass(eq=False)
class Block:
    """Page-aligned memory whose size is a power of two."""

    memory: np.ndarray
    is_for_upload: bool = False
    unpin: Callable[[], None] | None = None  # Set while the block is pinned for a GPU.
    readers: list[Child] = field(default_factory=list)  # Forks that may refer to it.

    def __post_init__(self) -> None:
        self.addresses = _find_addresses(self.memory)


def _find_addresses(memory: np.ndarray) -> range:
    return range(memory.ctypes.data, memory.ctypes.data + len(memory))


class Buffers:
    """A pool of private memory blocks. Returned blocks are reused, which avoids page faults.

    Rounding sizes up wastes only address space: untouched pages cost nothing.
    """

    def __init__(self, max_spare: int) -> None:
        self._max_spare = max_spare  # The limit on spare blocks of each size.
        # By capacity, and by whether they are for uploads.
        self._spare: defaultdict[tuple[int, bool], list[Block]] = defaultdict(list)
        self._blocks: set[Block] = set()  # All blocks, spare or in use.
        self._requests: Counter[int] = Counter()  # In this epoch, by capacity.
        self._earlier_requests: Counter[int] = Counter()  # In the last epoch.
        self._process = os.getpid()

    def take_bytes(self, size: int) -> np.ndarray:
        capacity = max(1 << (size - 1).bit_length(), _MIN_BYTES)
        self._requests[capacity] += 1
        try:
            block = self._spare[capacity, _purpose.is_upload].pop()
        except IndexError:
            self._blocks.add(block := self._make_block(capacity, _purpose.is_upload))
        # Every view, slice and tensor made from `lease` keeps it alive, and so the block in use.
        lease = np.frombuffer(block.memory.data, np.uint8, size)
        weakref.finalize(lease, self._release, block).atexit = False
        return lease

    def take(self, shape: tuple[int, ...], dtype: DTypeLike | torch.dtype) -> Any:
        """Return an uninitialised array, or a tensor if `dtype` is a torch dtype."""
        if isinstance(dtype, torch.dtype):
            if not (size := math.prod(shape) * dtype.itemsize):
                return torch.empty(shape, dtype=dtype)
            return torch.from_numpy(self.take_bytes(size)).view(dtype).reshape(shape)
        dtype = np.dtype(dtype)
        if dtype.hasobject or not (size := math.prod(shape) * dtype.itemsize):
            return np.empty(shape, dtype)
        return self.take_bytes(size).view(dtype).reshape(shape)

    def find_block(self, address: int) -> Block | None:
        return next((block for block in self._blocks.copy() if address in block.addresses), None)

    def start_epoch(self) -> None:
        """Free the large blocks that the last epoch seldom used, and reset the request counts."""
        self._earlier_requests = self._requests
        self._requests = Counter()
        for (capacity, _), spare in list(self._spare.items()):
            if self._is_rare(capacity):
                self._discard_all(spare)

    def close(self) -> None:
        """Free the spare blocks now, and each block in use when it is returned."""
        self._max_spare = 0
        for spare in list(self._spare.values()):
            self._discard_all(spare)

    def _is_rare(self, capacity: int) -> bool:
        if capacity < _LARGE_BYTES:
            return False
        counts = [*dict(self._requests).items(), *dict(self._earlier_requests).items()]
        return not any(2 * size >= capacity and count >= _MIN_REQUESTS for size, count in counts)

    def _release(self, block: Block) -> None:
        # The garbage collector may call this on any thread at any time, so it takes no lock.
        capacity = len(block.memory)
        spare = self._spare[capacity, block.is_for_upload]
        if len(spare) < self._max_spare and not self._is_rare(capacity):
            spare.append(block)
        elif os.getpid() == self._process:  # A forked child must not free its parent's pages.
            self._discard(block)

    def _discard_all(self, spare: list[Block]) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._discard(spare.pop())

    def _make_block(self, capacity: int, is_for_upload: bool) -> Block:
        if is_for_upload:
            return Block(_map_unforked(capacity), is_for_upload)
        memory = np.empty(capacity + mmap.PAGESIZE, np.uint8)
        return Block(memory[-memory.ctypes.data % mmap.PAGESIZE :][:capacity])

    def _discard(self, block: Block) -> None:
        self._blocks.discard(block)
        if block.unpin is not None:
            block.unpin()
            block.unpin = None


def _map_unforked(size: int) -> np.ndarray:
    """Return private memory whose pages stay out of a forked child, which sees zeros there.

    Otherwise each fork copies the pinned pages or, before Linux 5.9, detaches them from the GPU.
    """
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    for advice in (_MADV_WIPEONFORK, _MADV_HUGEPAGE):  # NumPy too asks for huge pages.
        with contextlib.suppress(OSError):  # Some sandboxes forbid this.
            mapping.madvise(advice)
    return np.frombuffer(mapping, np.uint8)


class _Segment(NamedTuple):
    """A mapped part of the memory file."""

    mapping: mmap.mmap
    offset: int
    addresses: range


class SharedBuffers(Buffers):
    """A pool of blocks in one growing, sparse memory file that the workers also map.

    The file has no name: it is not limited by the size of /dev/shm, and cannot outlive its users.

    A forked child shares these pages too. So a block that is in use at a fork is not reused until
    the child has exited, as the child may still read the batch.
    """

    def __init__(self, max_spare: int) -> None:
        super().__init__(max_spare)
        self.descriptor = create_memory_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._segments: list[_Segment] = []
        self._unused = np.empty(0, np.uint8)  # The rest of the last segment.
        self._freed: defaultdict[int, list[Block]] = defaultdict(list)  # Their pages were freed.
        self._lock = threading.Lock()
        self._parked: list[Block] = []  # Only children can still refer to these.
        announce_forks(self._lend_blocks)

    def start_epoch(self) -> None:
        self._release_parked()
        super().start_epoch()

    def find_offset(self, address: int) -> int | None:
        """Return the file offset of an address, or None if it is not in one of our blocks."""
        segment = self._find_segment(address)
        return segment and segment.offset + address - segment.addresses.start

    def _release_parked(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may be doing the same.
            for _ in range(len(self._parked)):
                self._release(self._parked.pop(0))

    def _lend_blocks(self, child: Child) -> None:
        self._release_parked()  # Otherwise each fork within an epoch would cost more memory.
        idle = set(self._parked).union(*map(list, list(self._spare.values())))
        for block in self._blocks - idle:
            if not block.is_for_upload:  # The program never sees those.
                block.readers = [*filter(Child.is_running, block.readers), child]

    def _release(self, block: Block) -> None:
        if any(map(Child.is_running, block.readers)):
            self._parked.append(block)
        else:
            block.readers.clear()
            super()._release(block)

    def _find_segment(self, address: int) -> _Segment | None:
        return next((segment for segment in self._segments if address in segment.addresses), None)

    def _make_block(self, capacity: int, is_for_upload: bool) -> Block:
        """A fork neither copies nor detaches shared pages, so any of them can be pinned."""
        with self._lock:
            if self._freed[capacity]:
                return Block(self._freed[capacity].pop().memory, is_for_upload)
            if len(self._unused) < capacity:
                self._grow(capacity)
            memory = self._unused[:capacity]
            self._unused = self._unused[capacity:]
            return Block(memory, is_for_upload)

    def _grow(self, capacity: int) -> None:
        """Double the file's size or, under a `ulimit`, grow it as far as the limit allows."""
        offset = sum(len(segment.addresses) for segment in self._segments)
        size = max(capacity, offset, _SEGMENT_BYTES)
        while True:
            try:
                os.ftruncate(self.descriptor, offset + size)
                mapping = mmap.mmap(self.descriptor, size, offset=offset)
                break
            except OSError as error:
                if size == capacity:
                    action = f"grow the memory that workers share to {offset + size:,} bytes"
                    raise explain_os_error(error, action, _MEMORY_REMEDY) from error
                size = max(size // 4 // capacity, 1) * capacity
        self._unused = np.frombuffer(mapping, np.uint8)
        self._segments.append(_Segment(mapping, offset, _find_addresses(self._unused)))

    def _discard(self, block: Block) -> None:
        super()._discard(block)
        segment = self._find_segment(block.addresses.start)
        assert segment is not None
        start = block.addresses.start - segment.addresses.start
        with contextlib.suppress(OSError):  # Some sandboxes forbid this. The pages are then reused.
            segment.mapping.madvise(mmap.MADV_REMOVE, start, len(block.memory))
        self._freed[len(block.memory)].append(block)
