"""One field's part of an index: compares its samples with their checksums, once each."""

from collections.abc import Callable

import numpy as np

from ffcv_bridge.beton.reading.checks import Extents
from ffcv_bridge.beton.reading.index import STALE, Entries, Index
from ffcv_bridge.compiler.kernels.jpeg.native import compute_checksum, compute_checksums

Locate = Callable[[np.ndarray], np.ndarray]  # From offsets in the file to addresses.

_FRESHNESS_SAMPLES = 16  # So many are compared at opening, to tell other data from damage.


class IndexedField:
    def __init__(self, index: Index, column: int, columns: int, extents: Extents) -> None:
        self._index = index
        self._column = column
        self._columns = columns
        self._extents = extents
        self._is_checked = np.zeros(len(extents.sizes), bool)

    @property
    def is_usable(self) -> bool:
        return self._index.is_usable

    def check_freshness(self, read_bytes: Callable[[int], bytes]) -> None:
        """Set the index aside if the dataset was written again with the same sizes and labels.

        Only the number of changed samples tells that from damage.
        """
        count = len(self._is_checked)
        indices = np.linspace(0, count - 1, min(count, _FRESHNESS_SAMPLES)).astype(np.int64)
        if entries := self._read(indices, checks=True):
            found = np.array([compute_checksum(read_bytes(index)) for index in indices], np.uint64)
            if 2 * np.count_nonzero(found != entries.heads["checksum"]) >= len(indices):
                self._index.set_aside(STALE)

    def has_checked(self, indices: np.ndarray) -> bool:
        return b"\0" not in self._is_checked[indices].tobytes()  # Far quicker than `all`.

    def check(self, indices: np.ndarray, locate: Locate) -> tuple[list[int], np.ndarray]:
        """Return the positions of changed samples, and the indices of newly found intact JPEGs."""
        rows = np.flatnonzero(~self._is_checked[indices])
        indices = indices[rows]
        entries = self._read(indices, checks=True) if len(rows) else None
        if entries is None:
            return [], indices[:0]
        addresses = locate(self._extents.pointers[indices])
        checksums = compute_checksums(addresses, self._extents.sizes[indices])
        is_same = checksums == entries.heads["checksum"]
        self._is_checked[indices[is_same]] = True
        return rows[~is_same].tolist(), indices[is_same & (entries.heads["channels"] > 0)]

    def look_up(self, indices: np.ndarray) -> Entries | None:
        """Return the samples' entries, or None unless all of them have passed `check`."""
        return self._read(indices, checks=False) if self.has_checked(indices) else None

    def prefetch(self, indices: np.ndarray) -> None:
        self._index.prefetch(lambda: self._number(indices))

    def _read(self, indices: np.ndarray, checks: bool) -> Entries | None:
        return self._index.read(self._number(indices), checks)

    def _number(self, indices: np.ndarray) -> np.ndarray:
        return indices.astype(np.int64) * self._columns + self._column
