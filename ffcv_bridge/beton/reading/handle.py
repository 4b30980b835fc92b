"""Holds the dataset file open, so that an epoch needs no new file descriptor."""

import hashlib
import mmap
import os
import stat
import weakref
from collections.abc import Mapping

import numpy as np

from ffcv_bridge.beton.reading.checks import Reader, refuse_file
from ffcv_bridge.beton.reading.format import CustomField
from ffcv_bridge.utils.errors import DataError, explain_os_error

_CHUNK_ROWS = 1 << 16


class FileHandle:
    """Reads a dataset file, and raises `DataError` if the file has changed since it was opened.

    Its path is used only once, so the file may be deleted or replaced at any time.
    """

    def __init__(self, path: str, custom_fields: Mapping[str, type[CustomField]]) -> None:
        self.path = path
        self._custom_fields = custom_fields
        # Without O_NONBLOCK, a named pipe would block for ever.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._status = os.fstat(self.descriptor)
        if not stat.S_ISREG(self._status.st_mode):
            raise refuse_file(path, "it is a folder or a special file")
        self.size = self._status.st_size
        self.reader = Reader(path, self.size, self._read_table, custom_fields)
        self.fingerprint = self._compute_fingerprint(self.reader)

    def map(self) -> np.ndarray:
        """Return the whole file as read-only bytes."""
        try:
            return np.frombuffer(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError as error:
            action = f"map the {self.size:,} bytes of {self.path}"
            raise explain_os_error(error, action, "Or pass os_cache=False.") from error

    def read_into(self, memory: np.ndarray, offset: int) -> None:
        """Fill `memory` with the file's bytes, starting at `offset`."""
        while len(memory):
            try:
                count = os.preadv(self.descriptor, [memory.data], offset)
            except OSError as error:
                raise self._refuse_unreadable(error) from error
            if not count:
                raise self.make_changed_error()
            memory = memory[count:]
            offset += count

    def check_unchanged(self) -> None:
        """Raise if the file has changed, which could pair new pixels with old labels, or crash."""
        try:
            status = os.fstat(self.descriptor)
            if status.st_size != self.size:
                raise self.make_changed_error()
            if status.st_mtime_ns != self._status.st_mtime_ns:  # It may only have been touched.
                reader = Reader(self.path, self.size, self._read_table, self._custom_fields)
                if self._compute_fingerprint(reader) != self.fingerprint:
                    raise self.make_changed_error()
                self._status = status
        except OSError as error:
            raise self._refuse_unreadable(error) from error

    def make_changed_error(self) -> DataError:
        problem = f"{self.path} was changed or removed after it was opened."
        return DataError(problem, remedy="Make a new loader or Dataset.")

    def _read_table(self, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
        table = np.empty(count, dtype)
        self.read_into(table.view(np.uint8), offset)
        table.flags.writeable = False
        return table

    def _refuse_unreadable(self, error: OSError) -> DataError:
        return DataError(
            f"{self.path} cannot be read: {error.strerror}.",
            remedy="Check its file system and the limit on open files, then iterate again.",
        )

    def _compute_fingerprint(self, reader: Reader) -> str:
        """Return a digest of all metadata and of evenly spaced data, for use in saved states."""
        table = reader.alloc_table
        digest = hashlib.sha256(reader.field_descriptors.tobytes())
        digest.update(table.view(np.uint8).data)
        for field in reader.metadata.dtype.names or ():
            metadata = reader.metadata[field]
            for name in metadata.dtype.names or [slice(None)]:  # Skips struct padding.
                for start in range(0, len(metadata), _CHUNK_ROWS):
                    digest.update(metadata[name][start : start + _CHUNK_ROWS].tobytes())
        for _, pointer, size in table[:: len(table) // 64 + 1].tolist():
            digest.update(os.pread(self.descriptor, min(size, 1 << 16), pointer))
        return digest.hexdigest()[:32]
