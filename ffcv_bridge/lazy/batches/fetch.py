"""The state of a `DataLoader`'s fetcher, which reads samples and collates them."""

import math
import weakref
from typing import Any

import torch

from ffcv_bridge.compiler.ir.samples import allocate_private, materialize
from ffcv_bridge.lazy.batches.blocks import find_pool
from ffcv_bridge.lazy.batches.parcels import MIN_BLOCK_BYTES

# A lazy value holds its source, which may be far larger than itself. Past this many bytes of
# sources, the values so far are made real.
_MAX_SOURCE_BYTES = 48 << 20


class Fetch:
    """Lazy values may live from one sample to the end of the next batch, and no longer."""

    def __init__(self, is_in_worker: bool) -> None:
        self.is_in_worker = is_in_worker
        self.is_compiled = False  # Whether it has read from a compiled Dataset.
        self.is_collated = False  # Whether all that is still made real goes into the batch.
        self.source_bytes = 0
        self.values: list[weakref.ref[Any]] = []  # This batch's lazy values, in order.
        self._earlier_values: list[weakref.ref[Any]] = []

    def limit_memory(self) -> None:
        if self.source_bytes > _MAX_SOURCE_BYTES:
            values, self.values = self.values, []
            _materialize_all(values)
            self.source_bytes = 0

    def finish_batch(self) -> None:
        """What has outlived two batches is in a cache or in a shuffle buffer."""
        self.is_collated = False
        _materialize_all(self._earlier_values)
        self._earlier_values, self.values = self.values, []
        self.source_bytes = 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, int]:
        """Like `allocate_private`, for a tensor that is likely to be part of the batch."""
        size = math.prod(shape) * dtype.itemsize
        is_sent = self.is_in_worker and self.is_compiled and size >= MIN_BLOCK_BYTES
        if not is_sent or (memory := find_pool().take(size)) is None:
            return allocate_private(shape, dtype)
        tensor = torch.frombuffer(memory, dtype=dtype).view(shape)
        return tensor, tensor.data_ptr()


def _materialize_all(values: list[weakref.ref[Any]]) -> None:
    for value in values:
        materialize(value())
