"""The open dataset file. It is opened once, so that an epoch needs no new file descriptor."""

import hashlib
import mmap
import os
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from ffcv_bridge.dataset.checks import open_reader
from ffcv_bridge.errors import DataError, explain_os_error

_ROWS_AT_ONCE = 1 << 16


class FileHandle:
    """Reads a dataset file, and raises `DataError` once the file is no longer what was opened."""

    def __init__(self, path: str, custom_fields: Mapping[str, Any]) -> None:
        self.path, self._custom_fields = path, custom_fields
        self.reader = open_reader(path, custom_fields)
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._status = os.fstat(self.descriptor)
        self.size = self._status.st_size
        self.fingerprint = self._take_fingerprint(self.reader)

    def map(self) -> np.ndarray:
        """Return the whole file as read-only bytes."""
        try:
            return np.frombuffer(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError as error:
            action = f"map the {self.size:,} bytes of {self.path}"
            raise explain_os_error(error, action, "Or pass os_cache=False.") from error

    def read_into(self, memory: np.ndarray, offset: int) -> None:
        """Fill all of `memory` with the bytes from `offset` on."""
        while len(memory):
            try:
                count = os.preadv(self.descriptor, [memory.data], offset)
            except OSError as error:
                raise self._refuse_unreadable(error) from error
            if not count:
                raise self.refuse_change()
            memory, offset = memory[count:], offset + count

    def check_unchanged(self) -> None:
        """Without this check, new pixels would get old labels, or the process would crash."""
        try:
            status = os.fstat(self.descriptor)
            if status.st_size != self.size:
                raise self.refuse_change()
            if status.st_mtime_ns != self._status.st_mtime_ns:  # It may only have been touched.
                reader = open_reader(self.path, self._custom_fields)
                if self._take_fingerprint(reader) != self.fingerprint:
                    raise self.refuse_change()
                self._status = status
        except OSError as error:
            raise self._refuse_unreadable(error) from error

    def refuse_change(self) -> DataError:
        return DataError(
            f"{self.path} was changed or removed after the loader opened it. Make a new loader."
        )

    def _refuse_unreadable(self, error: OSError) -> DataError:
        return DataError(
            f"{self.path} cannot be read: {error.strerror}. "
            "Check its file system and the limit on open files, then iterate again."
        )

    def _take_fingerprint(self, reader: Any) -> str:
        """Return a digest of all metadata and of a spread of the data. Saved states hold it."""
        table = reader.alloc_table
        digest = hashlib.sha256(reader.field_descriptors.tobytes())
        digest.update(table.view(np.uint8))
        for field in reader.metadata.dtype.names:
            metadata = reader.metadata[field]
            for name in metadata.dtype.names or [slice(None)]:  # Leaves out the padding.
                for start in range(0, len(metadata), _ROWS_AT_ONCE):
                    digest.update(metadata[name][start : start + _ROWS_AT_ONCE].tobytes())
        for _, pointer, size in table[:: len(table) // 64 + 1].tolist():
            digest.update(os.pread(self.descriptor, min(size, 1 << 16), pointer))
        return digest.hexdigest()[:32]
