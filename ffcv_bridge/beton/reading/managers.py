"""Subclasses of FFCV's memory managers that build their lookup tables lazily.

FFCV builds a Python set for every sample up front, which takes about 600 bytes and 3 microseconds
each. We read the file without those tables. Custom decoders and custom orders may still use them.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from ffcv import memory_managers
from ffcv.memory_managers.os_cache import OSCacheContext

from ffcv_bridge.utils.caching import cached_property


class _LazyTables:
    def __init__(self, reader: Any) -> None:
        self.reader = reader

    @cached_property
    def ptrs(self) -> np.ndarray:
        return np.sort(self.reader.alloc_table["ptr"])

    @cached_property
    def sizes(self) -> np.ndarray:
        table = self.reader.alloc_table
        return table["size"][np.argsort(table["ptr"])]

    @cached_property
    def ptr_to_size(self) -> dict[Any, Any]:
        return dict(zip(self.ptrs, self.sizes, strict=True))

    @cached_property
    def sample_to_pages(self) -> dict[Any, set[Any]]:
        return _group(self.reader.alloc_table["sample_id"], _find_pages(self.reader))

    @cached_property
    def page_to_samples(self) -> dict[Any, set[Any]]:
        return _group(_find_pages(self.reader), self.reader.alloc_table["sample_id"])


class OSCacheManager(_LazyTables, memory_managers.OSCacheManager):
    @cached_property
    def context(self) -> Any:
        return OSCacheContext(self).__enter__()


class ProcessCacheManager(_LazyTables, memory_managers.ProcessCacheManager):
    pass


def list_samples_by_page(reader: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the items of `page_to_samples` lazily, with samples ordered as in FFCV's sets."""
    pages = _find_pages(reader)
    rows = np.argsort(pages, kind="stable")
    for part in np.split(rows, np.flatnonzero(np.diff(pages[rows])) + 1) if len(rows) else ():
        samples = set(reader.alloc_table["sample_id"][part].tolist())
        yield int(pages[part[0]]), np.fromiter(samples, np.int64, len(samples))


def _find_pages(reader: Any) -> np.ndarray:
    return reader.alloc_table["ptr"] // np.uint64(reader.page_size)


def _group(keys: np.ndarray, values: np.ndarray) -> dict[Any, set[Any]]:
    groups = defaultdict(set)
    for key, value in zip(keys, values, strict=True):
        groups[key].add(value)
    return groups
