"""FFCV's reader and memory managers, as lazy views on the tables that we have read.

FFCV builds a Python set for every sample up front, which takes about 600 bytes and 3 microseconds
each. We read the file without those tables. Custom decoders and custom orders may still use them.
"""

import weakref
from collections import defaultdict

import ffcv.reader
import numpy as np
from ffcv import memory_managers, types
from ffcv.memory_managers.os_cache import OSCacheContext

from ffcv_bridge.beton.reading.checks import Reader
from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.utils.caching import cached_property


class StockReader(ffcv.reader.Reader):
    def __init__(self, reader: Reader) -> None:
        self.__dict__.update(vars(reader), _fname=reader.file_name)

    @cached_property
    def handlers(self) -> dict[str, object]:
        builtin = types.get_handlers(self.field_descriptors)
        pairs = zip(self.formats.items(), builtin, strict=True)
        return {name: format.custom or handler for (name, format), handler in pairs}


class Manager(memory_managers.MemoryManager):
    def __init__(self, reader: StockReader) -> None:
        self.reader = reader

    @cached_property
    def memory_read(self) -> object:
        """FFCV's compiled reader, which only custom operations use. It takes a second to build."""
        return self.compile_reader()

    @cached_property
    def ptrs(self) -> np.ndarray:
        return np.sort(self.reader.alloc_table["ptr"])

    @cached_property
    def sizes(self) -> np.ndarray:
        table = self.reader.alloc_table
        return table["size"][np.argsort(table["ptr"])]

    @cached_property
    def ptr_to_size(self) -> dict[int, int]:
        return dict(zip(self.ptrs, self.sizes, strict=True))

    @cached_property
    def sample_to_pages(self) -> dict[int, set[int]]:
        return _group(self.reader.alloc_table["sample_id"], _find_pages(self.reader))

    @cached_property
    def page_to_samples(self) -> dict[int, set[int]]:
        return _group(_find_pages(self.reader), self.reader.alloc_table["sample_id"])


class OSCacheManager(Manager, memory_managers.OSCacheManager):
    @cached_property
    def context(self) -> OSCacheContext:
        return OSCacheContext(self).__enter__()


class ProcessCacheManager(Manager, memory_managers.ProcessCacheManager):
    pass


_managers = weakref.WeakKeyDictionary[Storage, Manager]()


def find_manager(storage: Storage) -> Manager:
    if storage not in _managers:
        cls = OSCacheManager if storage.os_cache else ProcessCacheManager
        _managers[storage] = cls(StockReader(storage.reader))
    return _managers[storage]


def _find_pages(reader: StockReader) -> np.ndarray:
    return reader.alloc_table["ptr"] // np.uint64(reader.page_size)


def _group(keys: np.ndarray, values: np.ndarray) -> dict[int, set[int]]:
    groups = defaultdict(set)
    for key, value in zip(keys, values, strict=True):
        groups[key].add(value)
    return groups
