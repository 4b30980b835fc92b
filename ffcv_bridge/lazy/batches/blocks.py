"""Blocks of shared memory that a worker lends to the training process, and uses again.

Each block is a memory file of its own, so the kernel frees it once neither process maps it, however
they end. Its descriptor crosses a socket once. A flag in its header tells when it has come back.
"""

import itertools
import os
import select
import socket
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np

from ffcv_bridge.utils.memory_files import OpenFile, create_memory_file, map_file, prefault

_HEADER_BYTES = 64  # Also the alignment of torch's own tensors.
# A worker forgets a block that it has not used for this many batches: a free one is surplus, and
# the training loop seems to keep a lent one for good.
_MAX_IDLE_FREE = 8
_MAX_IDLE_LENT = 64

# The states of a block, in its first byte.
_RETURNED = 0
_LENT = 1
_RETIRED = 2  # A fork of the training process may still read it.


class BlockRef(NamedTuple):
    """What a pickled batch holds in place of a block's bytes."""

    pool: uuid.UUID
    block: int
    size: int


class Notice(NamedTuple):
    """What the training process must know before it opens the blocks of a batch."""

    pool: uuid.UUID
    socket: Any  # A `DupFd`, in the first notice only.
    forgotten: list[int]


@dataclass(eq=False)
class _Block:
    number: int
    memory: memoryview
    last_batch: int = 0
    lease: "weakref.ref[np.ndarray] | None" = None  # Alive while the worker refers to the block.

    @property
    def is_free(self) -> bool:
        return self.memory[0] == _RETURNED and not (self.lease and self.lease() is not None)


def _lease(memory: memoryview, size: int) -> np.ndarray:
    """Every view and tensor that is made from the result keeps it alive, unlike a slice."""
    return np.frombuffer(memory, np.uint8, size, _HEADER_BYTES)


class BlockPool:
    """A worker's blocks. Sizes are rounded up to powers of two: untouched pages cost nothing."""

    def __init__(self) -> None:
        self._name = uuid.uuid4()
        self._blocks: dict[int, _Block] = {}  # By the address after the header. Oldest first.
        self._free: dict[int, Iterator[_Block]] = {}  # For this batch, by length.
        self._numbers = itertools.count()
        self._batch = 0
        self._socket: socket.socket | None = None
        self._other_end: socket.socket | None = None  # Until it has been sent.

    def take(self, size: int) -> np.ndarray | None:
        """Return uninitialised bytes, or None if a limit of the system has been reached."""
        length = _HEADER_BYTES + (1 << (size - 1).bit_length())
        if (block := self._find_free(length)) is None:
            try:
                block = self._make_block(length)
            except OSError:
                return None
            prefault(np.frombuffer(block.memory, np.uint8, _HEADER_BYTES + size))
        lease = _lease(block.memory, size)
        block.lease = weakref.ref(lease)
        block.last_batch = self._batch
        return lease

    def lend(self, address: int, size: int) -> BlockRef | None:
        """Lend the block that `take` gave at this address. None if there is none, or it is lent."""
        block = self._blocks.get(address)
        if block is None or block.memory[0] != _RETURNED:
            return None
        block.memory[0] = _LENT
        block.last_batch = self._batch
        return BlockRef(self._name, block.number, size)

    def finish_batch(self) -> Notice | None:
        """Return what must go along with the batch, if anything."""
        self._batch += 1
        self._free.clear()
        stale = [address for address, block in self._blocks.items() if self._is_stale(block)]
        forgotten = [self._blocks.pop(address).number for address in stale]
        handle = None
        if self._other_end is not None:
            with self._other_end:
                handle = DupFd(self._other_end.fileno())
            self._other_end = None
        return Notice(self._name, handle, forgotten) if handle or forgotten else None

    def _find_free(self, length: int) -> _Block | None:
        """A batch may have hundreds of tensors, so one search serves all of a length."""
        if length not in self._free:
            fitting = (block for block in self._blocks.values() if len(block.memory) == length)
            self._free[length] = (block for block in list(fitting) if block.is_free)
        return next(self._free[length], None)

    def _is_stale(self, block: _Block) -> bool:
        limit = _MAX_IDLE_FREE if block.is_free else _MAX_IDLE_LENT
        return self._batch - block.last_batch > limit or block.memory[0] == _RETIRED

    def _make_block(self, length: int) -> _Block:
        if self._socket is None:
            kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
            self._socket, self._other_end = socket.socketpair(type=kind)
        file = OpenFile(create_memory_file())
        os.ftruncate(file.descriptor, length)
        memory = map_file(file, True, length)
        block = _Block(next(self._numbers), memory.data)
        socket.send_fds(self._socket, [block.number.to_bytes(8)], [file.descriptor])
        self._blocks[memory.ctypes.data + _HEADER_BYTES] = block
        return block


find_pool = cache(BlockPool)


class _Mappings:
    """The training process's mappings of one worker's blocks."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        weakref.finalize(self, self._socket.close)
        self._blocks: dict[int, memoryview] = {}

    @property
    def has_ended(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        return bool(poll.poll(0))

    def find(self, number: int) -> memoryview:
        while number not in self._blocks:
            message, descriptors, _, _ = socket.recv_fds(self._socket, 8, 1)
            if not descriptors:
                raise OSError("A batch could not be received. Raise the limit of `ulimit -n`.")
            file = OpenFile(descriptors[0])
            size = os.fstat(file.descriptor).st_size
            self._blocks[int.from_bytes(message)] = map_file(file, True, size).data
        return self._blocks[number]

    def forget(self, number: int) -> None:
        self.find(number)
        del self._blocks[number]


_mappings: dict[uuid.UUID, _Mappings] = {}
_forks = 0


def read_notice(notice: Notice) -> None:
    if notice.socket is not None:
        forget_ended_workers()
        _mappings[notice.pool] = _Mappings(notice.socket.detach())
    for number in notice.forgotten:
        _find_mappings(notice.pool).forget(number)


def open_block(ref: BlockRef) -> np.ndarray:
    """Return the block's bytes. It goes back to its worker when nothing refers to them."""
    memory = _find_mappings(ref.pool).find(ref.block)
    lease = _lease(memory, ref.size)
    weakref.finalize(lease, _give_back, memory, _forks).atexit = False
    return lease


def forget_ended_workers() -> None:
    """Unmap their blocks, apart from those of the batches that the program still has."""
    for pool, mappings in _mappings.copy().items():
        if mappings.has_ended:
            _mappings.pop(pool, None)


def _find_mappings(pool: uuid.UUID) -> _Mappings:
    if (mappings := _mappings.get(pool)) is None:
        raise ConnectionError("The DataLoader worker that made this batch has ended.")
    return mappings


def _give_back(memory: memoryview, forks: int) -> None:
    memory[0] = _RETURNED if forks == _forks else _RETIRED


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork, after_in_child=_mappings.clear)
os.register_at_fork(after_in_child=find_pool.cache_clear)
