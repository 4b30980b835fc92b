"""Prepares a batch's samples for a chain of calls, and gathers the results into a batch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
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
from ffcv_bridge.loading.workers.array_refs import ArrayRef, Pickling, mark_pickled, take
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

    def prepare(
        self, batch: InFlightBatch, count_input_bytes: Callable[[], int | list[int]]
    ) -> tuple[np.ndarray, list[Keys], np.ndarray]:
        """Return the memory for the results, and each sample's keys and slots in that memory."""
        estimate = self.estimate
        count = len(batch.indices)
        if estimate.arrays:
            sizes = np.array(estimate.arrays)
            regions = -(-count * sizes // 64) * 64
            starts = regions.cumsum() - regions + np.arange(count)[:, None] * sizes
        else:
            sizes = np.full(count, estimate.fixed)
            if estimate.per_input_byte:
                growth = np.multiply(count_input_bytes(), estimate.per_input_byte)
                sizes = sizes + np.rint(growth).astype(np.int64)
            sizes = (-(-sizes // estimate.alignment) * estimate.alignment)[:, None]
            starts = sizes.cumsum(0) - sizes
        slots = np.stack([starts, starts + sizes], axis=2)
        keys: Any = [None] * count
        if self.salts is not None:
            own = [
                batch.keys if salt is None else derive_step_keys(batch.keys, salt)
                for salt in self.salts
            ]
            keys = np.stack(own, 1).tolist()
            for position, picks in enumerate(self.picks):
                for row in np.flatnonzero(~find_picked(picks, batch.keys)) if picks else ():
                    keys[row][position] = None
        return batch.resources.buffers.take_bytes(max(int(slots[-1, -1, 1]), 1)), keys, slots

    def check(self, batch: InFlightBatch, replies: Sequence[Reply]) -> list[object]:
        """Return the results of all samples, or raise the first failure."""
        results: list[Any] = []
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

    def gather(self, results: list[object], memory: np.ndarray, base: int) -> object:
        """Return a batch if the results form one in place, else a list. `memory` is at `base`."""
        if self.estimate.arrays or isinstance(results[0], ArrayRef):
            try:
                return take(_collate_in_place(results), memory, base)
            except _Scattered:
                pass
        return take(results, memory, base)


class _Scattered(Exception):
    pass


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
