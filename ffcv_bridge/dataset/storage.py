"""A validated dataset: its fields, and access to their bytes during an epoch."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from ffcv_bridge.dataset.checks import find_extents
from ffcv_bridge.dataset.handle import FileHandle
from ffcv_bridge.dataset.managers import OSCacheManager, ProcessCacheManager
from ffcv_bridge.dataset.pages import Allocations, CachedPages, MappedPages, Pages
from ffcv_bridge.errors import DataError
from ffcv_bridge.threads import Threads

# Small files of small samples are not prefetched: Linux's own large read-ahead is faster for them,
# and a system call for each sample would slow down every later epoch.
_SMALL_FILE_BYTES, _SMALL_SAMPLE_BYTES = 1 << 30, 1 << 13


class StoredField:
    """One field of a dataset."""

    def __init__(self, storage: "Storage", name: str, number: int) -> None:
        self.name = name
        self.path = storage.path
        self.handler = storage.reader.handlers[name]
        self.metadata: np.ndarray = storage.reader.metadata[f"f{number}"]
        self._file = storage.file

    @cached_property
    def extents(self) -> Any:
        """Where each sample is in the file, or None. See `find_extents`."""
        return find_extents(self._file.reader, self.handler, self.metadata)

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
    def is_worth_prefetching(self) -> bool:
        return self.extents is not None and (
            self._file.size > _SMALL_FILE_BYTES or self.extents.sizes.mean() > _SMALL_SAMPLE_BYTES
        )

    @cached_property
    def unverified(self) -> np.ndarray:
        """Marks JPEGs never yet decoded in full. Decoding of the others can stop after the crop."""
        return np.ones(len(self.metadata), bool)

    def read_bytes(self, index: int) -> bytes:
        """Return a copy of one sample's data. This works outside an epoch."""
        content = np.empty(self.extents.sizes[index], np.uint8)
        self._file.read_into(content, self.extents.pointers[index])
        return content.tobytes()

    def refuse(self, index: int, cause: str) -> DataError:
        return DataError(
            f"Sample {index} of {self.path} is damaged in field {self.name!r}: {cause}.",
            remedy='Write the dataset again, or pass on_error="skip" to leave such samples out.',
            cli_remedy="Write the dataset again. `inspect --verify` lists all damaged samples.",
        )

    def find_damage(self, indices: np.ndarray) -> Iterator[tuple[int, DataError]]:
        """Yield the position in `indices`, and the error, of each sample with invalid metadata."""
        if self.extents is not None:
            for row in np.flatnonzero(self.extents.damage[indices]).tolist():
                yield row, self.refuse(indices[row], self.extents.describe_damage(indices[row]))


class Storage:
    """An open dataset."""

    def __init__(self, path: str, custom_fields: Mapping[str, Any], os_cache: bool) -> None:
        self.path = os.path.abspath(path)
        self.file = FileHandle(self.path, custom_fields)
        self.reader = self.file.reader
        self._mapping = self.file.map() if os_cache else None
        self.manager = (OSCacheManager if os_cache else ProcessCacheManager)(self.reader)
        self.fields = {
            name: StoredField(self, name, number)
            for number, name in enumerate(self.reader.handlers)
        }

    @cached_property
    def memory_read(self) -> Any:
        """FFCV's compiled reader, which only custom operations use. It takes a second to build."""
        return self.manager.compile_reader()

    def open_pages(
        self, order: np.ndarray, batch_size: int, fields: Iterable[StoredField], threads: Threads
    ) -> AbstractContextManager[Pages]:
        """Make `fields` readable for the samples in `order`. File reads run on `threads`."""
        self.file.check_unchanged()
        if self._mapping is None:
            return closing(
                CachedPages(self.file, self.manager, self._allocations, order, batch_size, threads)
            )
        prefetched = [field.extents for field in fields if field.is_worth_prefetching]
        return nullcontext(
            MappedPages(self.file, self.manager, self._mapping, order, batch_size, prefetched)
        )

    @cached_property
    def _allocations(self) -> Allocations:
        return Allocations(self.reader)
