"""Prepares a batch's samples for a chain of calls, and gathers the results into a batch."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ffcv_bridge.adapters import transformers
from ffcv_bridge.adapters.calling.calls import Keys
from ffcv_bridge.beton.reading.headers import HeaderReader
from ffcv_bridge.compiler.codegen.picks import Picks, find_picked
from ffcv_bridge.compiler.ir.samples import to_torch_dtype
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.tasks.base import make_step_error
from ffcv_bridge.loading.sampling.keys import derive_step_keys
from ffcv_bridge.loading.workers.array_refs import (
    ArrayRef,
    Pickling,
    count_bytes,
    mark_pickled,
    take,
)
from ffcv_bridge.loading.workers.worker import Reply, WorkItem
from ffcv_bridge.utils.errors import SampleError


@dataclass(frozen=True)
class SizeEstimate:
    """The bytes to reserve for a result. A wrong estimate only costs a copy."""

    fixed: int = 0
    per_input_byte: float = 0.0
    alignment: int = 1
    # For results that are collated next: the bytes of each array in one. Each of those arrays
    # then has a region of its own, in which the samples' arrays form a batch.
    arrays: tuple[int, ...] = ()


@dataclass(frozen=True)
class SampleWork:
    """What a chain's task knows about its calls. The sequences have an item for each call."""

    sites: Sequence[str]
    givens: Sequence[str]  # The input type of each call.
    # None leaves the random generators unseeded. A call whose salt is None gets the sample's key.
    salts: Sequence[int | None] | None
    picks: Sequence[Picks]  # What a sample must pick to get each call.
    estimate: SizeEstimate
    interleave: bool
    input_pickling: Pickling = False
    result_pickling: Pickling = False
    # For images that get their file's header: by their place in a Joint's tuple, or else by None.
    headers: Mapping[int | None, HeaderReader] = field(default_factory=dict)

    def prepare_inputs(self, value: Any, indices: np.ndarray) -> Any:
        if None in self.headers:
            return self.headers[None].attach(value, indices)
        if self.headers:
            columns: list[Any] = list(zip(*value, strict=True))
            for number, reader in self.headers.items():
                columns[number or 0] = reader.attach(columns[number or 0], indices)
            value = list(zip(*columns, strict=True))
        if not self.input_pickling:
            return value
        return [mark_pickled(sample, self.input_pickling) for sample in value]

    def make_item(self, samples: object, keys: list[Keys], slots: np.ndarray) -> WorkItem:
        return WorkItem(samples, keys, slots.tolist(), self.interleave, self.result_pickling)

    def allocate(self, batch: InFlightBatch, value: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the memory for the results of `value`, and each sample's slots in that memory."""
        estimate = self.estimate
        count = len(batch.indices)
        if estimate.arrays:
            sizes = np.array(estimate.arrays)
            regions = -(-count * sizes // 64) * 64
            starts = regions.cumsum() - regions + np.arange(count)[:, None] * sizes
        else:
            sizes = np.full(count, estimate.fixed)
            if estimate.per_input_byte:
                is_list = isinstance(value, list)
                inputs = list(map(count_bytes, value)) if is_list else value[0].nbytes
                sizes += np.rint(np.multiply(inputs, estimate.per_input_byte)).astype(np.int64)
            sizes = (-(-sizes // estimate.alignment) * estimate.alignment)[:, None]
            starts = sizes.cumsum(0) - sizes
        slots = np.stack([starts, starts + sizes], axis=2)
        return batch.resources.buffers.take_bytes(max(int(slots[-1, -1, 1]), 1)), slots

    def derive_keys(self, sample_keys: np.ndarray) -> list[Keys]:
        """Return each sample's key for each call, or None for a call that it did not pick."""
        if self.salts is None:
            return [None] * len(sample_keys)
        columns = [
            sample_keys if salt is None else derive_step_keys(sample_keys, salt)
            for salt in self.salts
        ]
        keys = np.stack(columns, 1).tolist()
        for position, picks in enumerate(self.picks):
            for row in np.flatnonzero(~find_picked(picks, sample_keys)) if picks else ():
                keys[row][position] = None
        return keys

    def gather(
        self, batch: InFlightBatch, replies: Sequence[Reply], memory: np.ndarray, base: int = 0
    ) -> object:
        """Return a batch if the results form one in place, else a list. `memory` is at `base`."""
        results = self._list_results(batch, replies)
        if self.estimate.arrays or isinstance(results[0], ArrayRef):
            with contextlib.suppress(_Scattered):
                results = _collate_in_place(results)
        return take(results, memory, base)

    def _list_results(self, batch: InFlightBatch, replies: Sequence[Reply]) -> list[object]:
        """Return the results of all samples, or raise the first failure."""
        results: list[object] = []
        for part, failure in replies:
            results += part
            if failure is None:
                continue
            sample = f"sample {batch.indices[len(results)]}"
            if isinstance(failure.error, SampleError):
                raise failure.error.name_sample(sample)
            remedy = (
                f" It was handed: {self.givens[failure.position]}. If it needs another input "
                "type, use wrap(..., input=...). If the sample is at fault, drop it from `indices`."
            )
            raise make_step_error(self.sites[failure.position], failure.error, sample, remedy)
        return results


class _Scattered(Exception):
    """The results do not form a batch where they lie."""


def _collate_in_place(results: list[Any]) -> Any:
    """Collate as `Arrange` does, if that moves no array. Otherwise raise `_Scattered`."""
    first = results[0]
    if any(type(result) is not type(first) for result in results):
        raise _Scattered
    if type(first) is ArrayRef:
        size = first.size
        if results == [first.shift(row * size) for row in range(len(results))]:
            return first._replace(shape=(len(results), *first.shape))
    elif type(first) is dict and all(list(result) == list(first) for result in results):
        return {name: _collate_in_place([result[name] for result in results]) for name in first}
    elif type(first) in (list, tuple) and all(len(result) == len(first) for result in results):
        return tuple(_collate_in_place(list(column)) for column in zip(*results, strict=True))
    elif type(first) in (bool, int, float):
        return default_collate(results)
    elif transformers.is_result(first):  # `Arrange` leaves these to torch.
        with contextlib.suppress(LookupError, RuntimeError, TypeError):
            return collate(results, collate_fn_map=default_collate_fn_map | {ArrayRef: _to_tensor})
    raise _Scattered


def _to_tensor(refs: Sequence[object], **_: object) -> ArrayRef:
    batch = _collate_in_place(list(refs))
    return batch._replace(dtype=to_torch_dtype(batch.dtype))
