"""A checked dataset, and the addresses of its samples under either of FFCV's memory managers."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from ffcv.memory_managers import OSCacheManager, ProcessCacheManager

from ffcv_bridge.dataset.checks import find_extents, open_reader
from ffcv_bridge.errors import DataError

SAMPLE_REMEDY = 'Write the dataset again, or pass on_error="skip" to leave such samples out.'


class StoredField:
    """One field of a dataset."""

    def __init__(self, storage: "Storage", name: str, number: int) -> None:
        self.name = name
        self.path = storage.path
        self.handler = storage.reader.handlers[name]
        self.metadata: np.ndarray = storage.reader.metadata[f"f{number}"]
        self._reader = storage.reader

    @cached_property
    def extents(self) -> Any:
        """See `find_extents`."""
        return find_extents(self._reader, self.handler, self.metadata)

    @property
    def holds_images(self) -> bool:
        return self.extents is not None and "height" in (self.metadata.dtype.names or ())

    @property
    def holds_bytes(self) -> bool:
        return self.extents is not None and "size" in (self.metadata.dtype.names or ())

    @cached_property
    def sizes_differ(self) -> bool:
        return bool(np.ptp(self.metadata["height"]) or np.ptp(self.metadata["width"]))

    @cached_property
    def unverified(self) -> np.ndarray:
        """The JPEGs not yet read to their end. The rest need only be read to their crop's end."""
        return np.ones(len(self.metadata), bool)

    def read_bytes(self, index: int) -> bytes:
        """One sample's data, outside any epoch."""
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), self.extents.sizes[index], self.extents.pointers[index])

    def refuse(self, index: int, cause: str) -> DataError:
        return DataError(
            f"Sample {index} of {self.path} is damaged in field {self.name!r}: {cause}. "
            + SAMPLE_REMEDY
        )

    def find_damage(self, indices: np.ndarray) -> Iterator[tuple[int, DataError]]:
        """Yield the position in `indices`, and the error, of each sample with unsound metadata."""
        if self.extents is not None:
            for row in np.flatnonzero(self.extents.damage[indices]).tolist():
                yield row, self.refuse(indices[row], self.extents.name_damage(indices[row]))


class Pages:
    """The file's bytes during one epoch."""

    def __init__(self, context: Any, are_recycled: bool) -> None:
        self.state = context.state  # What FFCV's decoders call `storage_state`.
        self.start_batch = context.start_batch
        self.are_recycled = are_recycled  # If so, `start_batch` voids the addresses given so far.

    def locate(self, pointers: np.ndarray) -> np.ndarray:
        """Turn offsets in the file into addresses."""
        memory = self.state[0]
        if not self.are_recycled:
            return memory.ctypes.data + pointers
        pages, offsets = np.divmod(pointers, memory.shape[1])
        slots = self.state[3][pages].astype(np.int64)
        return memory.ctypes.data + slots * memory.shape[1] + offsets


class Storage:
    """An open dataset."""

    def __init__(self, path: str, custom_fields: Mapping[str, Any], os_cache: bool) -> None:
        self.path = os.path.abspath(path)
        self.reader = open_reader(self.path, custom_fields)
        self._opened = os.stat(self.path)
        # FFCV's process cache fails on a file that has no pages.
        self._is_mapped = os_cache or not len(self.reader.alloc_table)
        self.manager = (OSCacheManager if self._is_mapped else ProcessCacheManager)(self.reader)
        if self._is_mapped:
            self.manager.context.__enter__()  # Maps the file, for good.
        self.fields = {
            name: StoredField(self, name, number)
            for number, name in enumerate(self.reader.handlers)
        }
        self._custom_fields = custom_fields
        self.fingerprint = _take_fingerprint(self.reader)

    @cached_property
    def memory_read(self) -> Any:
        """FFCV's compiled reader. It takes a second to make, and only custom operations use it."""
        return self.manager.compile_reader()

    @contextmanager
    def open_pages(self, batches: Sequence[np.ndarray]) -> Iterator[Pages]:
        """Make the batches readable. Call `start_batch` for each of them, in order."""
        self._check_unchanged()
        context = self.manager.schedule_epoch(batches)
        context.__enter__()  # The process cache returns nothing from this.
        try:
            yield Pages(context, are_recycled=not self._is_mapped)
        finally:
            context.__exit__(None, None, None)
            for thread in () if self._is_mapped else context.executor.threads:
                thread.join()

    def _check_unchanged(self) -> None:
        """Else new pixels would get old labels, or the process would crash or hang."""
        now = os.stat(self.path) if os.path.exists(self.path) else None
        if now is not None and os.path.samestat(now, self._opened):
            is_intact = now.st_size == self._opened.st_size and (
                now.st_mtime_ns == self._opened.st_mtime_ns
                or self.fingerprint
                == _take_fingerprint(open_reader(self.path, self._custom_fields))
            )
        else:
            is_intact = self._is_mapped  # A mapping keeps the old file alive.
        if not is_intact:
            raise DataError(
                f"{self.path} was changed or removed after the loader opened it. Make a new loader."
            )


def _take_fingerprint(reader: Any) -> str:
    """Return a digest of all metadata and of a spread of the data."""
    table = reader.alloc_table
    digest = hashlib.sha256(reader.field_descriptors.tobytes() + table.tobytes())
    for field in reader.metadata.dtype.names:
        metadata = reader.metadata[field]
        for name in metadata.dtype.names or [slice(None)]:  # Leaves out the padding.
            digest.update(metadata[name].tobytes())
    with open(reader.file_name, "rb") as file:
        for _, pointer, size in table[:: len(table) // 64 + 1].tolist():
            digest.update(os.pread(file.fileno(), min(size, 1 << 16), pointer))
    return digest.hexdigest()[:32]
