"""Writes a .beton file of images and labels, one sample at a time.

FFCV's writer must know the number of samples and the largest size beforehand, hangs when a sample
fails, and crashes with a bus error on a full disk.
"""

import shutil
from typing import IO, Any

import numpy as np
from ffcv import types
from ffcv.fields import FloatField, IntField, RGBImageField

from ffcv_bridge.writing.encoding import Encoded

_PAGE_SIZE = 1 << 23  # FFCV's default.
_TYPE_IDS = {cls: number for number, cls in types.TYPE_ID_HANDLER.items()}


def _round_up(offset: int, step: int) -> int:
    return -(-offset // step) * step


class Beton:
    """Reserves metadata for `capacity` samples, and buffers the allocation table in `spool`."""

    def __init__(self, file: IO[bytes], spool: IO[bytes], capacity: int, has_floats: bool) -> None:
        self.count = 0
        self._file, self._spool, self._page_size = file, spool, _PAGE_SIZE
        self._fields = {
            "image": RGBImageField(),
            "label": FloatField() if has_floats else IntField(),
        }
        self._record = np.zeros(1, types.get_metadata_type(list(self._fields.values())))
        self.record_size = self._record.itemsize
        self._records = types.HeaderType.itemsize + len(self._fields) * types.FieldDescType.itemsize
        self._end = _round_up(self._records + capacity * self._record.itemsize, _PAGE_SIZE)

    def add(self, image: Encoded, label: float) -> None:
        size = len(image.content)
        while size > self._page_size:  # Doubling the page size keeps each sample within one page.
            self._page_size *= 2
        if self._end % self._page_size + size > self._page_size:
            self._end = _round_up(self._end, self._page_size)
        self._file.seek(self._end)
        self._file.write(image.content)
        self._record["f0"], self._record["f1"] = (
            (image.mode, image.width, image.height, self._end),
            label,
        )
        self._file.seek(self._records + self.count * self._record.itemsize)
        self._file.write(self._record.tobytes())
        self._spool.write(
            np.array([(self.count, self._end, size)], types.ALLOC_TABLE_TYPE).tobytes()
        )
        self.count, self._end = self.count + 1, self._end + size

    def finish(self) -> None:
        table = max(self._end, self._page_size)
        self._file.seek(table)
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, self._file)
        header = types.CURRENT_VERSION, len(self._fields), self._page_size, self.count, table
        self._file.seek(0)
        self._file.write(np.array([header], types.HeaderType).tobytes())
        for name, field in self._fields.items():
            self._file.write(_describe(name, field))
        self._file.flush()


def _describe(name: str, field: Any) -> bytes:
    descriptor = np.zeros(1, types.FieldDescType)
    descriptor["type_id"], descriptor["arguments"] = _TYPE_IDS[type(field)], field.to_binary()[0]
    descriptor["name"][0, : len(name)] = list(name.encode())
    return descriptor.tobytes()
