"""Shares the arrays that a transform holds with workers and probes, without pickling them.

An array in shared memory, such as a tensor after `share_memory_()` or a `np.memmap`, is mapped from
the same file, so that later changes are visible. A large private array is written to a memory file
once, and mapped copy-on-write. In later epochs it is only compared with that snapshot.
"""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ffcv_bridge.adapters.calling.contents import LARGE_BYTES
from ffcv_bridge.utils.memory_files import OpenFile, create_memory_file, map_file

_shared_files = weakref.WeakValueDictionary[object, OpenFile]()  # Lets epochs reuse descriptors.


class Region(NamedTuple):
    """A byte range of a file."""

    file: OpenFile
    offset: int
    size: int
    shares_writes: bool


@dataclass(frozen=True)
class Span:
    """The address range of an array or of a tensor's storage."""

    owner: object
    address: int
    size: int
    may_be_shared: bool

    @classmethod
    def of_array(cls, array: np.ndarray) -> "Span":
        extents = [step * (n - 1) for step, n in zip(array.strides, array.shape, strict=True)]
        start = array.ctypes.data + sum(min(extent, 0) for extent in extents)
        root: object = array
        while isinstance(root, np.ndarray):
            root = root.base
        return cls(array, start, sum(map(abs, extents)) + array.itemsize, root is not None)

    @classmethod
    def of_storage(cls, storage: torch.UntypedStorage) -> "Span":
        is_foreign = storage.is_shared() or not storage.resizable()
        return cls(storage, storage.data_ptr(), storage.nbytes(), is_foreign)


def has_flat_memory(value: Any) -> bool:
    """Whether `value` is a non-empty plain array that can be rebuilt from its bytes."""
    return type(value) in (np.ndarray, np.memmap) and value.size > 0 and not value.dtype.hasobject


def view_as_array(memory: np.ndarray, cls: type[np.ndarray], offset: int, *layout: Any) -> Any:
    shape, dtype, strides = layout
    return np.ndarray(shape, dtype, memory.data, offset, strides).view(cls)


def describe_array(array: np.ndarray, span: Span) -> tuple[Any, ...]:
    """Return the arguments that `view_as_array` takes after `memory`."""
    return type(array), array.ctypes.data - span.address, array.shape, array.dtype, array.strides


def view_as_storage(memory: np.ndarray) -> torch.UntypedStorage:
    return torch.from_numpy(memory).untyped_storage()


def map_regions(regions: Sequence[Region]) -> list[np.ndarray]:
    """Map each region as writable bytes. Writes are private unless it has `shares_writes`."""
    ends: dict[tuple[OpenFile, bool], int] = {}
    for file, offset, size, shares_writes in regions:
        ends[file, shares_writes] = max(ends.get((file, shares_writes), 0), offset + size)
    maps = {key: map_file(*key, end) for key, end in ends.items()}
    return [
        maps[region.file, region.shares_writes][region.offset :][: region.size]
        for region in regions
    ]


class ArrayStore:
    """Finds the file region that backs an array, or creates one by taking a snapshot."""

    def __init__(self) -> None:
        self._snapshots: dict[tuple[int, int], Region] = {}  # Last plan's, by (address, size).
        self._found: dict[tuple[int, int], tuple[Region, Span]] = {}  # Located during this plan.
        self._file: OpenFile | None = None  # Holds this plan's snapshots.
        self._mappings: list[_Mapping] | None = None

    def locate(self, span: Span, useful_bytes: int) -> Region | None:
        """Return the region, or None if copying is better. Raises for unmappable shared memory."""
        key = span.address, span.size
        if key not in self._found:
            region = self._find_shared(span) if span.may_be_shared else None
            if region is None and useful_bytes >= max(LARGE_BYTES, span.size // 2):
                with contextlib.suppress(OSError):  # A `ulimit` was reached.
                    region = self._take_snapshot(span)
            if region is None:
                return None
            self._found[key] = region, span
        return self._found[key][0]

    def finish_plan(self) -> None:
        """Free the snapshots that this plan did not use. Arrays may change after this call."""
        self._snapshots = {key: region for key, (region, _) in self._found.items()}
        self._found = {}
        self._file = None
        self._mappings = None

    def close(self) -> None:
        self._found = {}
        self.finish_plan()

    def _take_snapshot(self, span: Span) -> Region:
        earlier = self._snapshots.get((span.address, span.size))
        if earlier is not None and isinstance(earlier.file, _SnapshotFile):
            (copy,) = map_regions([earlier])
            addresses = map(ctypes.c_void_p, (copy.ctypes.data, span.address))
            if ctypes.CDLL(None).memcmp(*addresses, ctypes.c_size_t(span.size)) == 0:
                return earlier
        self._file = self._file or _SnapshotFile(create_memory_file())
        offset = -(-os.fstat(self._file.descriptor).st_size // 64) * 64
        content = memoryview((ctypes.c_char * span.size).from_address(span.address))
        done = 0
        while done < span.size:
            done += os.pwrite(self._file.descriptor, content[done:], offset + done)
        return Region(self._file, offset, span.size, shares_writes=False)

    def _find_shared(self, span: Span) -> Region | None:
        if self._mappings is None:
            lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
            self._mappings = [_Mapping(line) for line in lines if line.split(None, 2)[1][3] == "s"]
        for mapping in self._mappings:
            if span.address in mapping.addresses:
                offset = mapping.offset + span.address - mapping.addresses.start
                return Region(mapping.open(), offset, span.size, mapping.is_writable)
        return None


class _SnapshotFile(OpenFile):
    """A file whose bytes never change, unlike those of a file that the program has mapped."""


class _Mapping:
    """A line of /proc/self/maps."""

    def __init__(self, line: str) -> None:
        addresses, permissions, offset, _, inode, self._path = [*line.split(None, 5), ""][:6]
        self.addresses = range(*(int(end, 16) for end in addresses.split("-")))
        self.offset = int(offset, 16)
        self._inode = int(inode)
        self.is_writable = "w" in permissions

    def open(self) -> OpenFile:
        """Open the mapped file. Shared memory is often unnamed, but its owner has a descriptor."""
        key = self._path, self._inode, self.is_writable
        if (file := _shared_files.get(key)) is None:
            paths = [self._path, *(f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))]
            if (path := next(filter(self._is_mapped_from, paths), None)) is None:
                raise TypeError("it holds shared memory that only a forked process could map")
            mode = os.O_RDWR if self.is_writable else os.O_RDONLY
            file = _shared_files[key] = OpenFile(os.open(path, mode))
        return file

    def _is_mapped_from(self, path: str) -> bool:
        try:
            has_name = path == self._path or os.readlink(path) == self._path
            return has_name and os.stat(path).st_ino == self._inode and os.path.isfile(path)
        except OSError:
            return False
