"""Pickles a worker's batch, with its large tensors and arrays in blocks that are reused.

torch would pickle it later, on a thread where an exception makes the `DataLoader` hang. Pickling
also finds every lazy value, whatever holds it.
"""

import ctypes
import io
import pickle
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from ffcv_bridge.compiler.ir.samples import find_address, materialize
from ffcv_bridge.lazy.batches.blocks import BlockRef, Notice, find_pool, open_block, read_notice
from ffcv_bridge.lazy.checks import Report, make_report, read_report

MIN_BLOCK_BYTES = 1 << 15  # Less than this is quicker to send through the pipe.
# A view of less than this part of its storage is likely a row of one of the Dataset's own tensors.
# torch shares such a storage once, which is better than a copy for each batch.
_MIN_COVERAGE = 0.25


@dataclass
class Parcel:
    """It turns into its batch when it is unpickled."""

    notice: Notice | None
    report: Report | None
    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_parcel, (self.notice, self.report, self.content)


def make_parcel(batch: Any) -> Parcel:
    _BatchPickler(file := io.BytesIO()).dump(batch)
    return Parcel(find_pool().finish_batch(), make_report(), file.getvalue())


def _open_parcel(notice: Notice | None, report: Report | None, content: bytes) -> Any:
    if notice:
        read_notice(notice)
    if report:
        read_report(report)
    return pickle.loads(content)


class _BatchPickler(ForkingPickler):
    """Replaces only how storages travel. So classes, strides and aliases arrive as with torch."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._used_bytes = 0  # Of the last tensor, whose storage comes next.

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            materialize(value)
            if value.layout == torch.strided:
                self._used_bytes = value.numel() * value.element_size()
        elif type(value) is torch.UntypedStorage and value.device.type == "cpu":
            return NotImplemented if value.is_shared() else self._reduce_storage(value)
        elif type(value) is np.ndarray and value.nbytes >= MIN_BLOCK_BYTES:
            is_flat = (
                value.flags.c_contiguous and value.dtype.isnative and value.dtype.kind in "biuf"
            )
            if is_flat and (ref := _lend_copy(find_address(value), value.nbytes)):
                return _open_array, (ref, value.shape, value.dtype)
        return NotImplemented

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        address = storage.data_ptr()
        size = storage.nbytes()
        if 0 < size < MIN_BLOCK_BYTES:
            return _load_storage, (ctypes.string_at(address, size),)
        ref = find_pool().lend(address, size)
        if ref is None and 0 < size * _MIN_COVERAGE <= self._used_bytes:
            ref = _lend_copy(address, size)
        return (_open_storage, (ref,)) if ref else NotImplemented


def _lend_copy(address: int, size: int) -> BlockRef | None:
    pool = find_pool()
    if (memory := pool.take(size)) is None:
        return None
    ctypes.memmove(find_address(memory), address, size)
    return pool.lend(find_address(memory), size)


def _load_storage(content: bytes) -> torch.UntypedStorage:
    return _make_storage(np.frombuffer(bytearray(content), np.uint8))


def _open_storage(ref: BlockRef) -> torch.UntypedStorage:
    return _make_storage(open_block(ref))


def _make_storage(memory: np.ndarray) -> torch.UntypedStorage:
    storage: Any = torch.from_numpy(memory).untyped_storage()
    storage._bridge_memory = memory  # `share_memory_` would free it under any NumPy views.
    return storage


def _open_array(ref: BlockRef, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """torch's arrays arrive in private memory, which a fork's changes do not reach."""
    return open_block(ref).view(dtype).reshape(shape).copy()
