"""Lends a sample's slots in the batch to traced code, so that its results need no copy.

The code gets ordinary arrays and tensors, which it may change or keep. They are views of a second
mapping of the batch's memory. If one is kept, or is returned in another place than expected, its
pages in that mapping are replaced by a private copy, and nothing more is lent.
"""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ffcv_bridge.calling.calls import Chain
from ffcv_bridge.ir.samples import allocate_private, find_address, result_allocator
from ffcv_bridge.workers.array_refs import Slot, list_arrays, to_raw_dtype

_MAP_FIXED = 0x10


class _Loan(NamedTuple):
    array: "weakref.ref[np.ndarray]"  # Every view of the memory keeps this alive.
    address: int
    size: int


class Lender:
    """Serves one chain. It expects each sample's results to be allocated like the last one's."""

    def __init__(self, mapping: "SecondMapping") -> None:
        self._mapping, self._has_stopped = mapping, False
        self._expected: dict[int, int] = {}  # The slot for each allocation, by its number.

    def process(
        self, chain: Chain, sample: Any, keys: Any, slots: Sequence[Slot], put: Callable[..., Any]
    ) -> Any:
        """Like `chain.process`. `put(result, filled=...)` stores what is not in its slot yet."""
        if self._has_stopped:
            return chain.process(sample, keys, put)
        self._slots, self._count = slots, 0
        self._numbers: dict[int, int] = {}  # Of the latest allocation at each address.
        self._loans: dict[int, _Loan] = {}  # By slot.
        token = result_allocator.set(self._allocate)
        try:
            return chain.process(sample, keys, lambda it: put(it, filled=self._settle(it)))
        finally:
            result_allocator.reset(token)
            if any(each.array() is not None for each in self._loans.values()):
                self._stop()

    def _allocate(self, shape: tuple[int, ...], dtype: Any) -> tuple[Any, int]:
        slot = self._expected.get(self._count, len(self._slots))
        start, stop = self._slots[slot] if slot < len(self._slots) else (0, 0)
        size = math.prod(shape) * dtype.itemsize
        if size > stop - start or start % dtype.itemsize:
            value, address = allocate_private(shape, dtype)
        else:
            is_tensor = isinstance(dtype, torch.dtype)
            raw = to_raw_dtype(dtype) if is_tensor else (dtype, dtype)
            value, address = self._mapping.view(start, stop, shape, raw[0])
            self._loans[slot] = _Loan(weakref.ref(value), address, size)
            value = torch.from_numpy(value) if is_tensor else value
            value = value if raw[1] == dtype else value.view(dtype)
        self._numbers[address] = self._count
        self._count += 1
        return value, address

    def _settle(self, result: Any) -> set[int]:
        """Return the slots that already hold their part of `result`. The others become free."""
        result_allocator.set(allocate_private)
        self._expected, filled = {}, set()
        for slot, array in enumerate(list_arrays(result) if self._count else ()):
            if (address := _find_start(array)) in self._numbers:
                self._expected[self._numbers[address]] = slot
                if slot in self._loans and self._loans[slot][1:] == (address, array.nbytes):
                    filled.add(slot)
        if all(slot in filled or it.array() is None for slot, it in self._loans.items()):
            return filled
        self._stop()
        return set()

    def _stop(self) -> None:
        arrays = [each.array() for each in self._loans.values()]
        self._mapping.abandon([each for each in arrays if each is not None])
        self._loans, self._has_stopped = {}, True


def _find_start(value: Any) -> int:
    """Return where a contiguous array or tensor starts, or 0."""
    if isinstance(value, torch.Tensor):
        return value.data_ptr() if value.is_contiguous() else 0
    return find_address(value) if isinstance(value, np.ndarray) and value.flags.c_contiguous else 0


class SecondMapping:
    """A mapping of the shared memory file that is used only for loans."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._memory: Any = b""
        self._address = 0

    def view(self, start: int, stop: int, shape: Any, dtype: np.dtype) -> tuple[np.ndarray, int]:
        if stop > len(self._memory):
            self._memory = mmap.mmap(self._descriptor, os.fstat(self._descriptor).st_size)
            self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        return np.ndarray(shape, dtype, self._memory, start), self._address + start

    def abandon(self, arrays: Sequence[np.ndarray]) -> None:
        """Leave this mapping to the arrays that use it, with private copies of their pages."""
        library, self._memory = ctypes.CDLL(None, use_errno=True), b""
        library.mmap.restype = ctypes.c_ssize_t
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        for address, size in [(find_address(each), each.nbytes) for each in arrays]:
            start = address - address % mmap.PAGESIZE
            length = address + size - start + -(address + size) % mmap.PAGESIZE
            content = ctypes.string_at(start, length)
            place = ctypes.c_void_p(start), ctypes.c_size_t(length)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            if library.mmap(*place, access, flags, -1, ctypes.c_long(0)) != start:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            ctypes.memmove(start, content, length)
