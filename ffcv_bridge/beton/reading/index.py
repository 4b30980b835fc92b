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
from ffcv_bridge.compiler.kernels.jpeg.native import compute_checksums
from ffcv_bridge.utils.caching import cached_property

_DAMAGED = "it is damaged"
STALE = "it was made for another dataset, or this one has since been written again or damaged"


class _Unusable(Exception):
    pass


@dataclass(frozen=True)
class Entries:
    """Some entries of an index. The addresses are valid while the `Index` is alive."""

    memory: np.ndarray  # The whole index,
    address: int  # and where it starts.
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
        self.is_usable = False
        try:
            self._open(dataset, entry_count)
            self.is_usable = True
        except FileNotFoundError:
            pass
        except OSError as error:
            self._warn(f"it cannot be read ({error.strerror})")
        except _Unusable as cause:
            self._warn(str(cause))

    def read(self, numbers: np.ndarray, checks: bool) -> Entries | None:
        """Return entries, or None if the index is unusable. Check each entry the first time."""
        starts, sizes = self._locate(numbers)
        if not self.is_usable:
            return None
        entries = Entries(self._memory, self._address, starts, sizes)
        if checks:
            addresses = self._address + starts
            seals = compute_checksums(addresses + SEAL_SIZE, sizes - SEAL_SIZE)
            if (seals ^ numbers.astype(np.uint64) != entries.heads["seal"]).any():
                self.set_aside(_DAMAGED)
                return None
        return entries

    def prefetch(self, find_numbers: Callable[[], np.ndarray]) -> None:
        def find_ranges() -> tuple[np.ndarray, np.ndarray]:
            starts, sizes = self._locate(find_numbers())
            return (starts, sizes) if self.is_usable else (starts[:0], sizes[:0])

        if self.is_usable:
            self._prefetch(find_ranges)

    def set_aside(self, cause: str) -> None:
        if self.is_usable:
            self.is_usable = False
            self._warn(cause)

    def _open(self, dataset: FileHandle, entry_count: int) -> None:
        # Without O_NONBLOCK, a named pipe of this name would block for ever.
        self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._prefetch = Prefetcher(self._descriptor)
        size, _ = self._status = self._read_status()
        start = os.pread(self._descriptor, HEADER.itemsize, 0)
        if len(start) < HEADER.itemsize or not start.startswith(MAGIC):
            raise _Unusable("it is not an index")
        header = np.frombuffer(start, HEADER)[0]
        if header["version"] != VERSION:
            raise _Unusable(f"it has version {header['version']}, and this release reads {VERSION}")
        if header["dataset"] != checksum_metadata(
            dataset.descriptor, dataset.reader.metadata.itemsize
        ):
            raise _Unusable(STALE)
        self._end = size - (entry_count + 1) * OFFSET.itemsize
        if self._end < HEADER.itemsize:
            raise _Unusable(_DAMAGED)
        mapping = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)
        self._memory = np.frombuffer(mapping, np.uint8)
        self._address = self._memory.ctypes.data
        self._offsets = self._memory[self._end :].view(OFFSET)
        if self._offsets[-1] != self._end:
            raise _Unusable(_DAMAGED)

    def _locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries' offsets and sizes, which lie in the file if it is still usable."""
        # Replacing the index leaves our mapping intact. Overwriting it in place does not.
        if self.is_usable and self._has_changed():
            self.set_aside("it was changed while in use")
        if not self.is_usable:
            return numbers, numbers
        starts = self._offsets[numbers]
        stops = self._offsets[numbers + 1]
        is_inside = (starts >= HEADER.itemsize) & (starts < stops) & (stops <= self._end)
        if not (is_inside & ((sizes := stops - starts) >= ENTRY.itemsize)).all():
            self.set_aside(_DAMAGED)
        return starts, sizes

    def _read_status(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _has_changed(self) -> bool:
        try:
            return self._read_status() != self._status
        except OSError:  # On NFS, another host has replaced the file.
            return True

    def _warn(self, cause: str) -> None:
        warnings.warn(
            f"{self._path} is not used: {cause}. Without it, loading is slower and no checksums "
            f"are compared. If the dataset is sound, run {describe_indexing(self._dataset)}.",
            stacklevel=2,
        )
