"""Keeps the dataset's bytes in memory during an epoch: memory-mapped, or in our own cache.

FFCV's own process cache ignores failed and short reads, and hangs if a thread cannot open the file.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from ffcv_bridge.beton.reading.checks import Reader
from ffcv_bridge.beton.reading.handle import FileHandle
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.futures import Future
from ffcv_bridge.utils.threads import Threads

_BATCHES_READ_AHEAD = 3  # For `CachedPages`. FFCV uses the same number.
_USE = np.dtype([("first", "i8"), ("last", "i8"), ("start", "i8"), ("stop", "i8")])


class Pages(Protocol):
    reuses_memory: bool  # Whether `start_batch` invalidates the addresses that `locate` returned.

    def make_state(self, pointers: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        """The tuple that FFCV's decoders receive as `storage_state`, given all allocations."""

    def start_batch(self, number: int) -> list[Future[object]]:
        """Call this for each batch in turn. The batch is readable once the futures are done."""

    def locate(self, pointers: np.ndarray) -> np.ndarray:
        """Convert file offsets to memory addresses."""


@dataclass(frozen=True)
class MappedPages:
    """A memory-mapped file. Tells Linux which samples come next, so that it prefetches just those.

    Otherwise each sample that is not in the page cache would block on a page fault, and Linux
    would read several times the sample's size around it.
    """

    file: FileHandle
    memory: np.ndarray
    order: np.ndarray
    batch_size: int
    prefetchers: Sequence[Callable[[np.ndarray], None]]  # Each takes the indices of samples.
    reuses_memory = False

    def make_state(self, pointers: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.memory, pointers, sizes

    def start_batch(self, number: int) -> list[Future[object]]:
        self.file.check_unchanged()
        start = (number + 1) * self.batch_size if number else 0
        upcoming = self.order[start : (number + 2) * self.batch_size]
        for prefetch in self.prefetchers:
            prefetch(upcoming)
        return []

    def locate(self, pointers: np.ndarray) -> np.ndarray:
        return self._address + pointers

    @cached_property
    def _address(self) -> int:
        return self.memory.ctypes.data


class Allocations:
    """Finds the rows of the allocation table that belong to given samples."""

    def __init__(self, reader: Reader) -> None:
        samples = reader.alloc_table["sample_id"].astype(np.int64)
        self._rows = np.argsort(samples, kind="stable")
        self._starts = np.zeros(int(reader.num_samples) + 1, np.int64)
        np.cumsum(np.bincount(samples, minlength=int(reader.num_samples)), out=self._starts[1:])

    def find(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows, and for each row the position of its sample in `samples`."""
        starts = self._starts[samples]
        counts = self._starts[1:][samples] - starts
        positions = np.repeat(np.arange(len(samples)), counts)
        shifts = starts - (counts.cumsum() - counts)
        return self._rows[np.arange(len(positions)) + shifts[positions]], positions


class CachedPages:
    """Caches each page in a slot, from shortly before the first batch that uses it to the last."""

    reuses_memory = True

    def __init__(
        self,
        file: FileHandle,
        allocations: Allocations,
        order: np.ndarray,
        batch_size: int,
        threads: Threads,
    ) -> None:
        self._file = file
        self._threads = threads
        self._page_size = int(file.reader.page_size)
        self._uses = _find_uses(file, allocations, order, batch_size)
        self._to_load: defaultdict[int, list[int]] = defaultdict(list)  # Pages, by batch.
        self._loads: defaultdict[int, list[Future[object]]] = defaultdict(list)  # By waiting batch.
        self._slots = np.zeros(len(self._uses), np.uint32)  # By page.
        self._memory = np.empty((self._assign_slots(), self._page_size), np.uint8)
        self._is_closed = False

    def make_state(self, pointers: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        return self._memory, pointers, sizes, self._slots

    def start_batch(self, number: int) -> list[Future[object]]:
        self._file.check_unchanged()
        for page in self._to_load.pop(number, ()):
            batch = int(self._uses["first"][page])
            self._loads[batch].append(self._threads.submit(batch, partial(self._load, page)))
        return self._loads.pop(number, [])

    def locate(self, pointers: np.ndarray) -> np.ndarray:
        pages, offsets = np.divmod(pointers, self._page_size)
        slots = self._slots[pages].astype(np.int64)
        return self._memory.ctypes.data + slots * self._page_size + offsets

    def close(self) -> None:
        """Cancel the reads that have not begun."""
        self._is_closed = True

    def _assign_slots(self) -> int:
        """Give each used page a cache slot and a batch that loads it. Return the slot count."""
        first = self._uses["first"].tolist()
        last = self._uses["last"].tolist()
        used = np.flatnonzero(self._uses["stop"]).tolist()
        expiring = sorted(used, key=last.__getitem__, reverse=True)
        free = []
        count = 0
        for page in sorted(used, key=first.__getitem__):
            batch = max(first[page] - _BATCHES_READ_AHEAD, 0)
            while last[expiring[-1]] < batch:
                free.append(self._slots[expiring.pop()])
            if not free:
                free.append(count)
                count += 1
            self._slots[page] = free.pop()
            self._to_load[batch].append(page)
        return count

    def _load(self, page: int) -> None:
        if not self._is_closed:
            _, _, start, stop = self._uses[page].tolist()
            slot = self._memory[self._slots[page]]
            self._file.read_into(slot[start:stop], page * self._page_size + start)
            self._file.check_unchanged()


def _find_uses(
    file: FileHandle, allocations: Allocations, order: np.ndarray, batch_size: int
) -> np.ndarray:
    """Return, for each page, the first and last batch that use it and the byte range they use."""
    table = file.reader.alloc_table
    page_size = int(file.reader.page_size)
    uses = np.zeros(file.size // page_size + 1, _USE)
    uses["first"] = len(order)
    uses["start"] = page_size
    step = 1 << 16  # Keeps the temporary arrays small.
    for offset in range(0, len(order), step):
        rows, positions = allocations.find(order[offset : offset + step])
        has_data = table["size"][rows] > 0
        entries = table[rows[has_data]]
        batches = (positions[has_data] + offset) // batch_size
        pages, starts = np.divmod(entries["ptr"].astype(np.int64), page_size)
        np.minimum.at(uses["first"], pages, batches)
        np.maximum.at(uses["last"], pages, batches)
        np.minimum.at(uses["start"], pages, starts)
        np.maximum.at(uses["stop"], pages, starts + entries["size"].astype(np.int64))
    return uses
