"""Writes a .beton file and its index, one sample at a time.

FFCV's writer must know the number of samples and the largest size beforehand, hangs when a sample
fails, and crashes with a bus error on a full disk.
"""

import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from ffcv_bridge.beton.reading.format import (
    ALLOCATION,
    DESCRIPTOR,
    HEADER,
    VERSION,
    find_record_type,
)
from ffcv_bridge.beton.writing.columns import Cell, Column, Placed
from ffcv_bridge.beton.writing.indexing import IndexWriter

_PAGE_SIZE = 1 << 23  # FFCV's default.
_CHUNK_ROWS = 256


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
        self._records = HEADER.itemsize + len(columns) * DESCRIPTOR.itemsize
        self._start = self._end = _round_up(self._find_metadata_end(expected), _PAGE_SIZE)

    def add(self, cells: Sequence[Cell]) -> None:
        cells = [
            column.admit(cell) for column, cell in zip(self._columns.values(), cells, strict=True)
        ]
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
        table = table_end = max(self._end, self._page_size)
        record_type = self._find_record_type()
        for first, rows in self._read_spool():
            records = np.zeros(len(rows), record_type)
            allocations = []
            for number, row in enumerate(rows):
                record = []
                for column, (pointer, *rest) in zip(self._columns.values(), row, strict=True):
                    pointer += shift if pointer < moved_end else 0
                    metadata, placed = column.resolve(Placed(pointer, *rest))
                    record.append(metadata)
                    if placed.entry:
                        allocations.append((first + number, placed.pointer, placed.size))
                        index.add(placed.entry)
                records[number] = tuple(record)
            self._file.seek(self._records + first * record_type.itemsize)
            self._file.write(records.tobytes())
            self._file.seek(table_end)
            table_end += self._file.write(np.array(allocations, ALLOCATION).tobytes())
        self._file.truncate(table_end)  # Extends the file, if there are only numbers.
        header = VERSION, len(self._columns), self._page_size, self.count, table
        self._file.seek(0)
        self._file.write(np.array([header], HEADER).tobytes())
        for name, column in zip(names, self._columns.values(), strict=True):
            self._file.write(column.field.to_descriptor(name))
        self._file.flush()
        index.finish(self._file.fileno(), record_type.itemsize)

    def _find_record_type(self) -> np.dtype:
        return find_record_type(column.field for column in self._columns.values())

    def _find_metadata_end(self, count: int) -> int:
        return self._records + count * self._find_record_type().itemsize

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

    def _read_spool(self) -> Iterator[tuple[int, list[Any]]]:
        """Yield the rows in chunks, each with the number of its first sample."""
        self._spool.seek(0)
        for first in range(0, self.count, _CHUNK_ROWS):
            size = min(_CHUNK_ROWS, self.count - first)
            yield first, [pickle.load(self._spool) for _ in range(size)]
