"""Reads a dataset's index. Nothing in it is used until it has passed a check.

An index that fails one is set aside with a warning, and the dataset loads as if it had none.
"""

import mmap
import os
import shlex
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ffcv_bridge.beton.reading.checks import Extents
from ffcv_bridge.beton.reading.handle import FileHandle
from ffcv_bridge.beton.reading.index_format import (
    ENTRY,
    HEADER,
    MAGIC,
    OFFSET,
    SEAL_SIZE,
    VERSION,
    checksum_metadata,
    find_index_file,
)
from ffcv_bridge.beton.reading.prefetching import Prefetcher
from ffcv_bridge.compiler.kernels.jpeg.native import compute_checksum, compute_checksums
from ffcv_bridge.utils.caching import cached_property

Locate = Callable[[np.ndarray], np.ndarray]  # From offsets in the dataset to addresses.

_DAMAGED = "it is damaged"
_STALE = "it was made for another dataset, or this one has since been written again or damaged"
_FRESHNESS_SAMPLES = 16  # So many are compared at opening, to tell other data from damage.


@dataclass(frozen=True)
class Entries:
    """Some entries of an index. The addresses are valid while the `Index` is alive."""

    memory: np.ndarray  # The whole index.
    address: int  # Of `memory`.
    starts: np.ndarray
    sizes: np.ndarray

    @cached_property
    def heads(self) -> np.ndarray:
        """The `ENTRY` records. Reading them misses the CPU's cache, so it is done on demand."""
        return self.memory[self.starts[:, None] + np.arange(ENTRY.itemsize)].view(ENTRY)[:, 0]

    @property
    def table_addresses(self) -> np.ndarray:
        return self.starts + (self.address + ENTRY.itemsize)

    @property
    def table_sizes(self) -> np.ndarray:
        return self.sizes - ENTRY.itemsize

    def copy_table(self, row: int) -> bytes:
        start = int(self.starts[row])
        return self.memory[start + ENTRY.itemsize : start + int(self.sizes[row])].tobytes()


def describe_indexing(dataset: str) -> str:
    return f"`ffcv-bridge index {shlex.quote(dataset)}`"


class Index:
    """A memory-mapped index, which all loaders and ranks share through the page cache."""

    def __init__(self, dataset: FileHandle, entry_count: int) -> None:
        self._dataset = dataset.path
        self._path = find_index_file(dataset.path)
        self.is_usable = True
        try:
            if fault := self._open(dataset, entry_count):
                self.set_aside(fault)
        except FileNotFoundError:
            self.is_usable = False
        except OSError as error:
            self.set_aside(f"it cannot be read ({error.strerror})")

    def read(self, numbers: np.ndarray) -> Entries | None:
        """Return entries that lie within the file, or None if the index is unusable."""
        # Replacing the index leaves our mapping intact. Overwriting it in place does not.
        if self.is_usable and self._has_changed():
            self.set_aside("it was changed while in use")
        if not self.is_usable:
            return None
        starts = self._offsets[numbers]
        stops = self._offsets[numbers + 1]
        sizes = stops - starts
        is_inside = (starts >= HEADER.itemsize) & (starts < stops) & (stops <= self._end)
        if (is_inside & (sizes >= ENTRY.itemsize)).all():
            return Entries(self._memory, self._address, starts, sizes)
        self.set_aside(_DAMAGED)
        return None

    def read_checked(self, numbers: np.ndarray) -> Entries | None:
        """Like `read`, but compares the entries with their seals. Use it for the first read."""
        if (entries := self.read(numbers)) is None:
            return None
        addresses = entries.address + entries.starts
        seals = compute_checksums(addresses + SEAL_SIZE, entries.sizes - SEAL_SIZE)
        if (seals ^ numbers.astype(np.uint64) == entries.heads["seal"]).all():
            return entries
        self.set_aside(_DAMAGED)
        return None

    def prefetch(self, find_numbers: Callable[[], np.ndarray]) -> None:
        def find_ranges() -> tuple[np.ndarray, np.ndarray]:
            entries = self.read(find_numbers())
            return (entries.starts, entries.sizes) if entries else (np.empty(0), np.empty(0))

        self._prefetch(find_ranges)

    def set_aside(self, cause: str) -> None:
        if self.is_usable:
            self.is_usable = False
            warnings.warn(
                f"{self._path} is not used: {cause}. Without it, loading is slower and no "
                "checksums are compared. If the dataset is sound, run "
                f"{describe_indexing(self._dataset)}.",
                stacklevel=2,
            )

    def _open(self, dataset: FileHandle, entry_count: int) -> str | None:
        """Map the file. Return why it is unusable, if it is."""
        # Without O_NONBLOCK, a named pipe of this name would block for ever.
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._prefetch = Prefetcher(self._descriptor)
        self._status = os.fstat(self._descriptor)
        start = os.pread(self._descriptor, HEADER.itemsize, 0)
        if len(start) < HEADER.itemsize or not start.startswith(MAGIC):
            return "it is not an index"
        _, version, checksum = np.frombuffer(start, HEADER)[0].tolist()
        if version != VERSION:
            return f"it has version {version}, and this release reads {VERSION}"
        if checksum != checksum_metadata(dataset.descriptor, dataset.reader.metadata.itemsize):
            return _STALE
        self._end = self._status.st_size - (entry_count + 1) * OFFSET.itemsize
        if self._end < HEADER.itemsize:
            return _DAMAGED
        mapping = mmap.mmap(self._descriptor, self._status.st_size, access=mmap.ACCESS_READ)
        self._memory = np.frombuffer(mapping, np.uint8)
        self._address = self._memory.ctypes.data
        self._offsets = self._memory[self._end :].view(OFFSET)
        return None if self._offsets[-1] == self._end else _DAMAGED

    def _has_changed(self) -> bool:
        try:
            now = os.fstat(self._descriptor)
        except OSError:  # On NFS, another host has replaced the file.
            return True
        return now.st_size != self._status.st_size or now.st_mtime_ns != self._status.st_mtime_ns


class IndexedField:
    """One field's part of an index. Compares its samples with their checksums, once each."""

    def __init__(self, index: Index, column: int, columns: int, extents: Extents) -> None:
        self._index = index
        self._column = column
        self._columns = columns
        self._extents = extents
        self._is_checked = np.zeros(len(extents.sizes), bool)

    @property
    def is_usable(self) -> bool:
        return self._index.is_usable

    def check_freshness(self, read_bytes: Callable[[int], bytes]) -> None:
        """Set the index aside if the dataset was written again with the same sizes and labels.

        Only the number of changed samples tells that from damage.
        """
        count = len(self._is_checked)
        indices = np.linspace(0, count - 1, min(count, _FRESHNESS_SAMPLES)).astype(np.int64)
        if entries := self._index.read_checked(self._number(indices)):
            found = np.array([compute_checksum(read_bytes(index)) for index in indices], np.uint64)
            if 2 * np.count_nonzero(found != entries.heads["checksum"]) >= len(indices):
                self._index.set_aside(_STALE)

    def has_checked(self, indices: np.ndarray) -> bool:
        return b"\0" not in self._is_checked[indices].tobytes()  # Far quicker than `all`.

    def check(self, indices: np.ndarray, locate: Locate) -> tuple[list[int], np.ndarray]:
        """Return the positions of changed samples, and the indices of newly found intact JPEGs."""
        rows = np.flatnonzero(~self._is_checked[indices])
        indices = indices[rows]
        entries = self._index.read_checked(self._number(indices)) if len(rows) else None
        if entries is None:
            return [], indices[:0]
        addresses = locate(self._extents.pointers[indices])
        checksums = compute_checksums(addresses, self._extents.sizes[indices])
        is_same = checksums == entries.heads["checksum"]
        self._is_checked[indices[is_same]] = True
        return rows[~is_same].tolist(), indices[is_same & (entries.heads["channels"] > 0)]

    def look_up(self, indices: np.ndarray) -> Entries | None:
        """Return the samples' entries, or None unless all of them have passed `check`."""
        return self._index.read(self._number(indices)) if self.has_checked(indices) else None

    def prefetch(self, indices: np.ndarray) -> None:
        self._index.prefetch(lambda: self._number(indices))

    def _number(self, indices: np.ndarray) -> np.ndarray:
        return indices.astype(np.int64) * self._columns + self._column
