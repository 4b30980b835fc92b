"""A validated dataset: its fields, and access to their bytes during an epoch."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np

from ffcv_bridge.beton.reading.checks import JPEG, find_extents
from ffcv_bridge.beton.reading.classes import ClassesFile
from ffcv_bridge.beton.reading.format import CustomField, FieldType
from ffcv_bridge.beton.reading.handle import FileHandle
from ffcv_bridge.beton.reading.index import Entries, Index, IndexedField, Locate, describe_indexing
from ffcv_bridge.beton.reading.pages import Allocations, CachedPages, MappedPages, Pages
from ffcv_bridge.beton.reading.prefetching import Prefetcher
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import DataError
from ffcv_bridge.utils.threads import Threads

# Small files of small samples are not prefetched: Linux's own large read-ahead is faster for them,
# and a system call for each sample would slow down every later epoch.
_SMALL_FILE_BYTES = 1 << 30
_SMALL_SAMPLE_BYTES = 1 << 13
_UNINDEXED_TYPES = FieldType.IntField, FieldType.FloatField, FieldType.Custom


class StoredField:
    """One field of a dataset."""

    def __init__(self, storage: "Storage", name: str, number: int) -> None:
        self.name = name
        self.path = storage.path
        self.format = storage.reader.formats[name]
        self.metadata: np.ndarray = storage.reader.metadata[f"f{number}"]
        self.written_as = self.format.type_id
        self.index: IndexedField | None = None  # Set by `Storage.open_index`.
        self._file = storage.file
        self._prefetch = Prefetcher(storage.file.descriptor)

    @cached_property
    def extents(self) -> Any:
        """Where each sample is in the file, or None. See `find_extents`."""
        return find_extents(self._file.reader, self.format, self.metadata)

    @cached_property
    def holds_images(self) -> bool:
        return self.format.is_stored_as(FieldType.RGBImageField)

    @cached_property
    def holds_bytes(self) -> bool:
        return self.format.is_stored_as(FieldType.BytesField)

    @cached_property
    def sizes_differ(self) -> bool:
        return bool(np.ptp(self.metadata["height"]) or np.ptp(self.metadata["width"]))

    @cached_property
    def mean_pixels(self) -> int:
        return int(self.metadata["height"].mean() * self.metadata["width"].mean())

    @cached_property
    def jpeg_sizes(self) -> np.ndarray:
        """The bytes of each image that is a JPEG, and 0 for the others."""
        is_jpeg = self.metadata["mode"] == JPEG
        return self.extents.sizes if is_jpeg.all() else self.extents.sizes * is_jpeg

    @cached_property
    def is_worth_prefetching(self) -> bool:
        return self.extents is not None and (
            self._file.size > _SMALL_FILE_BYTES or self.extents.sizes.mean() > _SMALL_SAMPLE_BYTES
        )

    @cached_property
    def unverified(self) -> np.ndarray:
        """Marks JPEGs that must be read to their end, as nothing shows yet that they are intact."""
        return np.ones(len(self.metadata), bool)

    @cached_property
    def holds_jpegs(self) -> bool:
        """For a `BytesField`, the first sample decides."""
        if self.holds_images:
            return bool((self.metadata["mode"] == JPEG).any())
        return self.holds_bytes and self.read_bytes(0).startswith(b"\xff\xd8")

    def look_up(self, indices: np.ndarray) -> Entries | None:
        """Return the samples' entries in the index, if there is one and they match it."""
        return None if self.index is None else self.index.look_up(indices)

    def prefetch(self, indices: np.ndarray) -> None:
        self._prefetch(lambda: (self.extents.pointers[indices], self.extents.sizes[indices]))
        if self.index is not None:
            self.index.prefetch(indices)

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

    def find_damage(
        self, indices: np.ndarray, pages: Pages | None = None
    ) -> Iterator[tuple[int, DataError]]:
        """Yield the position in `indices`, and the error, of each sample with invalid metadata.

        With `pages`, also those whose bytes differ from the index's checksum.
        """
        return self._find_damage(indices, None if pages is None else pages.locate)

    def read_checked(self, index: int) -> bytes:
        """Like `read_bytes`, but raises the error that `find_damage` would yield."""
        content = self.read_bytes(index)
        address = np.frombuffer(content, np.uint8).ctypes.data
        for _, error in self._find_damage(np.array([index]), lambda _: np.array([address])):
            raise error
        return content

    def _find_damage(
        self, indices: np.ndarray, locate: Locate | None
    ) -> Iterator[tuple[int, DataError]]:
        if locate is not None and self.index is not None and not self.index.has_checked(indices):
            changed, intact_jpegs = self.index.check(indices, locate)
            self.unverified[intact_jpegs] = False
            yield from ((row, self._refuse_changed(indices[row])) for row in changed)
        if self._has_invalid_metadata:
            for row in np.flatnonzero(self.extents.damage[indices]).tolist():
                yield row, self.refuse(indices[row], self.extents.describe_damage(indices[row]))

    @cached_property
    def _has_invalid_metadata(self) -> bool:
        return self.extents is not None and bool(self.extents.damage.any())

    def _refuse_changed(self, index: int) -> DataError:
        hint = f"if that was on purpose, run {describe_indexing(self.path)}"
        return self.refuse(index, f"its bytes have changed since the index was made ({hint})")


class Storage:
    """An open dataset."""

    def __init__(
        self, path: str, custom_fields: Mapping[str, type[CustomField]], os_cache: bool
    ) -> None:
        self.path = os.path.abspath(path)
        self.file = FileHandle(self.path, custom_fields)
        self.reader = self.file.reader
        self.sample_count = int(self.reader.num_samples)
        self.classes_file = ClassesFile(Path(self.path))
        self._mapping = self.file.map() if os_cache else None
        self.os_cache = os_cache
        self.fields = {
            name: StoredField(self, name, number) for number, name in enumerate(self.reader.formats)
        }

    def list_indexed_fields(self) -> list[StoredField]:
        """Return the fields that an index covers. Their types in the file decide that."""
        return [field for field in self.fields.values() if field.written_as not in _UNINDEXED_TYPES]

    def open_index(self) -> Self:
        """Use the dataset's index from now on, if it has one that fits."""
        fields = self.list_indexed_fields()
        index = Index(self.file, len(fields) * self.sample_count)
        for column, field in enumerate(fields):
            if index.is_usable and field.extents is not None:
                field.index = IndexedField(index, column, len(fields), field.extents)
                field.index.check_freshness(field.read_bytes)
        return self

    def open_pages(
        self, order: np.ndarray, batch_size: int, fields: Iterable[StoredField], threads: Threads
    ) -> AbstractContextManager[Pages]:
        """Make `fields` readable for the samples in `order`. File reads run on `threads`."""
        self.file.check_unchanged()
        if self._mapping is None:
            return closing(CachedPages(self.file, self._allocations, order, batch_size, threads))
        prefetchers = [field.prefetch for field in fields if field.is_worth_prefetching]
        return nullcontext(MappedPages(self.file, self._mapping, order, batch_size, prefetchers))

    @cached_property
    def _allocations(self) -> Allocations:
        return Allocations(self.reader)
