"""Tasks that call foreign transforms in their own libraries."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ffcv_bridge.calling.calls import CallFailed, Chain
from ffcv_bridge.errors import TransformError
from ffcv_bridge.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.runtime.tasks.base import Placement, Task, describe_batch, make_step_error
from ffcv_bridge.sampling.keys import derive_step_keys
from ffcv_bridge.trees import copy_sample, map_leaves
from ffcv_bridge.workers.array_refs import ArrayRef, count_bytes, put, take
from ffcv_bridge.workers.buffers import SharedBuffers
from ffcv_bridge.workers.pool import PickledChain, WorkerDied, Workers
from ffcv_bridge.workers.worker import Reply, WorkItem, process_item

_WORTH_SHARING = 1024  # Bytes. Smaller arrays are quicker to pickle.


@dataclass(frozen=True)
class SizeEstimate:
    """The bytes to reserve for a result. A wrong estimate only costs a copy."""

    fixed: int = 0
    per_input_byte: float = 0.0
    alignment: int = 1


@dataclass(frozen=True)
class SampleWork:
    """Prepares samples for a chain of calls, and gathers the results into a batch."""

    sites: Sequence[str]
    givens: Sequence[str]  # The input type of each call.
    salts: Sequence[int] | None  # None leaves the random generators unseeded.
    estimate: SizeEstimate
    interleave: bool

    def prepare(self, batch: InFlightBatch, value: Any) -> tuple[np.ndarray, WorkItem]:
        """Return the memory for the results, and the work item for the whole batch."""
        estimate, sizes = self.estimate, np.full(len(value), self.estimate.fixed)
        if estimate.per_input_byte:
            is_list = isinstance(value, list)
            inputs = [count_bytes(each) for each in value] if is_list else value[0].nbytes
            sizes = sizes + np.rint(np.multiply(inputs, estimate.per_input_byte)).astype(np.int64)
        edges = [0, *(-(-sizes // estimate.alignment) * estimate.alignment).cumsum().tolist()]
        keys: Any = [None] * len(value)
        if self.salts is not None:
            keys = np.stack([derive_step_keys(batch.keys, salt) for salt in self.salts], 1).tolist()
        memory = batch.resources.buffers.take_bytes(max(edges[-1], 1))
        return memory, WorkItem(value, keys, edges, self.interleave)

    def gather(
        self, batch: InFlightBatch, replies: Sequence[Reply], memory: np.ndarray, base: int
    ) -> Any:
        """Return one array if the results are contiguous, else a list. `memory` is at `base`."""
        results: list[Any] = []
        for part, failure in replies:
            results += part
            if failure is not None:
                sample = f"sample {batch.indices[len(results)]}"
                remedy = (
                    f" It was handed: {self.givens[failure.position]}. If it needs another input "
                    "type, use wrap(..., input=...). If the sample is at fault, drop it from "
                    "`indices`."
                )
                raise make_step_error(self.sites[failure.position], failure.error, sample, remedy)
        first = results[0]
        if isinstance(first, ArrayRef) and all(isinstance(each, ArrayRef) for each in results):
            size = first.size
            if results == [first.shift(row * size) for row in range(len(results))]:
                return first.shift(-base)._replace(shape=(len(results), *first.shape)).view(memory)
        return take(_shift(results, -base), memory)


def _shift(tree: Any, distance: int) -> Any:
    return map_leaves(
        lambda leaf: leaf.shift(distance) if isinstance(leaf, ArrayRef) else leaf, tree
    )


@dataclass(frozen=True)
class CallHere(Task):
    """Makes the calls on the thread that runs the task."""

    chain: Chain
    work: SampleWork

    may_overwrite = False

    @property
    def placement(self) -> Placement:
        return Placement.STAGE if self.work.salts is None else Placement.CALLER

    def run(self, batch: InFlightBatch, value: Any) -> Any:
        memory, item = self.work.prepare(batch, value)
        with nullcontext() if self.work.salts is None else self.chain.preserving_rng_state():
            reply = process_item(self.chain, item, memory)
        return self.work.gather(batch, [reply], memory, 0)


@dataclass(frozen=True)
class CallInWorkers(Task):
    workers: Workers
    chain: PickledChain
    work: SampleWork

    placement = Placement.POOL
    may_overwrite = False

    def run(self, batch: InFlightBatch, value: Any) -> Pending:
        buffers = self.workers.buffers
        memory, item = self.work.prepare(batch, value)
        base = buffers.find_offset(memory.ctypes.data)
        assert base is not None

        def send(rows: slice) -> Reply:
            kept = [memory]  # Alive until the worker is done, even if the epoch is abandoned.
            samples = map_leaves(lambda leaf: _share(leaf, buffers, kept), value[rows])
            edges = [base + edge for edge in item.edges[rows.start : rows.stop + 1]]
            part = WorkItem(samples, item.keys[rows], edges, item.interleave)
            try:
                return self.workers.apply(self.chain, part, batch.stopped)
            except WorkerDied as death:
                raise TransformError(
                    f"A worker process died {death}, while it ran {' to '.join(self._ends)} on "
                    f"samples {batch.indices[rows].tolist()}.",
                    remedy="Iterating again starts a new one.",
                ) from None

        return batch.spread(send, lambda replies: self.work.gather(batch, replies, memory, base))

    @property
    def _ends(self) -> list[str]:
        return list(dict.fromkeys([self.work.sites[0], self.work.sites[-1]]))


def _share(sample: Any, buffers: SharedBuffers, kept: list[np.ndarray]) -> Any:
    """Return a reference to a sample or batch in shared memory, copying it there if needed."""
    if (ref := _find_ref(sample, buffers)) is not None:
        return ref
    if not isinstance(sample, np.ndarray | torch.Tensor):
        return sample
    if isinstance(sample, np.ndarray) and sample.nbytes < _WORTH_SHARING:
        return sample
    kept.append(memory := buffers.take_bytes(max(sample.nbytes, 1)))
    return _shift(put(sample, memory, 0, len(memory)), buffers.find_offset(memory.ctypes.data) or 0)


def _find_ref(sample: Any, buffers: SharedBuffers) -> ArrayRef | None:
    interleaved = False
    if isinstance(sample, np.ndarray) and sample.flags.c_contiguous:
        address = sample.ctypes.data
    elif isinstance(sample, torch.Tensor) and sample.is_contiguous():
        address = sample.data_ptr()
    elif isinstance(sample, torch.Tensor) and sample.ndim >= 3:
        address, interleaved = sample.data_ptr() * sample.movedim(-3, -1).is_contiguous(), True
    else:
        return None
    offset = buffers.find_offset(address)
    return (
        None if offset is None else ArrayRef(offset, tuple(sample.shape), sample.dtype, interleaved)
    )


@dataclass(frozen=True)
class CallOnBatch(Task):
    """Calls a transform on the whole batch, or on a tuple of several fields' batches."""

    site: str
    chain: Chain
    salt: int | None  # None leaves the random generators unseeded.

    @property
    def placement(self) -> Placement:
        """Only the caller's thread can seed the global generators without disturbing the user."""
        return Placement.STAGE if self.salt is None else Placement.CALLER

    def run(self, batch: InFlightBatch, value: Any, *others: Any) -> Any:
        value = (value, *others) if others else value
        try:
            if self.salt is None:
                return self.chain.apply(value, None)
            with self.chain.preserving_rng_state():
                return self._apply(value, derive_step_keys(batch.keys[:1], self.salt).tolist())
        except CallFailed as failed:
            error = failed.__cause__ or failed
        raise make_step_error(self.site, error, describe_batch(batch))

    def _apply(self, value: Any, keys: list[int]) -> Any:
        """Call the transform. Repeat the first call, seeded, if it created a new generator."""
        generators = self.chain.generators[0]
        is_first = not (generators.is_library_code or generators.was_seeded)
        backup = copy_sample(value) if is_first else None
        result = self.chain.apply(value, keys)
        if self.chain.adopt_new_generators() and is_first:
            return self.chain.apply(backup, keys)
        return result
