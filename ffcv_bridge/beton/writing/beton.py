"""Writes a .beton file and its index, one sample at a time.

FFCV's writer must know the number of samples and the largest size beforehand, hangs when a sample
fails, and crashes with a bus error on a full disk.
"""

import os
import pickle
from array import array
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np

from ffcv_bridge.beton.reading.format import DESCRIPTOR, HEADER, VERSION, find_record_type
from ffcv_bridge.beton.writing.columns import Cell, Column, Placed
from ffcv_bridge.beton.writing.indexing import IndexWriter

_PAGE_SIZE = 1 << 23  # FFCV's default.


def _round_up(offset: int, step: int) -> int:
    return -(-offset // step) * step


class Beton:
    """Writes contents to `file` at once, and keeps the rest of a sample in `spool` until the end.

    Room is left for the metadata of `expected` samples, but there may be any number.
    """

    def __init__(
        self, file: IO[bytes], spool: IO[bytes], columns: Mapping[str, Column], expected: int
    ) -> None:
        self.count = 0
        self._file = file
        self._spool = spool
        self._columns = columns
        self._page_size = _PAGE_SIZE
        self._start = _round_up(self._find_metadata_end(expected), _PAGE_SIZE)  # Of the contents.
        self._end = self._start

    def add(self, encoded: Mapping[str, Cell]) -> None:
        cells = [column.admit(encoded[name]) for name, column in self._columns.items()]
        # FFCV finds an allocation by its address, so an empty one must not share that.
        contents = [(cell.content or b"\0") if cell.entry else b"" for cell in cells]
        size = sum(map(len, contents))
        while size > self._page_size:  # Doubling the page size keeps each sample within one page.
            self._page_size *= 2
        if self._end % self._page_size + size > self._page_size:
            self._end = _round_up(self._end, self._page_size)
        self._file.seek(self._end)
        row = []
        for cell, content in zip(cells, contents, strict=True):
            row.append((self._end, len(cell.content), cell.entry, cell.note))
            self._end += self._file.write(content)
        pickle.dump(row, self._spool)
        self.count += 1

    def finish(self, names: Sequence[str], index: IndexWriter) -> None:
        """Write the metadata, in which the columns get these names."""
        moved_end, shift = self._make_room()
        records = np.zeros(self.count, self._find_record_type())
        allocations = array("Q")  # The numbers of each `ALLOCATION` in turn.
        self._spool.seek(0)
        for number in range(self.count):
            record = []
            row = pickle.load(self._spool)
            for column, (pointer, *rest) in zip(self._columns.values(), row, strict=True):
                pointer += shift if pointer < moved_end else 0
                metadata, placed = column.resolve(Placed(pointer, *rest))
                record.append(metadata)
                if placed.entry:
                    allocations.extend((number, placed.pointer, placed.size))
                    index.add(placed.entry)
            records[number] = tuple(record)
        table = max(self._end, self._page_size)
        header = VERSION, len(self._columns), self._page_size, self.count, table
        self._file.seek(0)
        self._file.write(np.array([header], HEADER).tobytes())
        for name, column in zip(names, self._columns.values(), strict=True):
            self._file.write(column.field.to_descriptor(name))
        self._file.write(records.view(np.uint8).data)
        self._file.seek(table)
        self._file.write(np.asarray(allocations, "<u8").data)
        self._file.truncate()  # Extends the file, if there are only numbers.
        self._file.flush()
        index.finish(self._file.fileno(), records.itemsize)

    def _find_record_type(self) -> np.dtype:
        return find_record_type(column.field for column in self._columns.values())

    def _find_metadata_end(self, count: int) -> int:
        descriptors = len(self._columns) * DESCRIPTOR.itemsize
        return HEADER.itemsize + descriptors + count * self._find_record_type().itemsize

    def _make_room(self) -> tuple[int, int]:
        """Move the pages that the metadata needs to the end. Return their old end and the shift."""
        if (needed := self._find_metadata_end(self.count)) <= self._start:
            return 0, 0
        pages_end = _round_up(needed, self._page_size)
        first_page = self._start - self._start % self._page_size
        shift = _round_up(max(self._end, pages_end), self._page_size) - first_page
        self._file.flush()
        for offset in range(self._start, pages_end, _PAGE_SIZE):
            self._file.seek(offset + shift)
            self._file.write(os.pread(self._file.fileno(), _PAGE_SIZE, offset))
        self._end = min(self._end, pages_end) + shift
        return pages_end, shift
