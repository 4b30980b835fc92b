"""Tasks that call foreign transforms in their own libraries."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calling.calls import CallFailed, Chain
from ffcv_bridge.adapters.calling.torch_state import threads_for
from ffcv_bridge.loading.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.loading.runtime.tasks.base import Placement, Task, describe_batch, make_step_error
from ffcv_bridge.loading.runtime.tasks.sample_work import SampleWork
from ffcv_bridge.loading.sampling.keys import derive_step_keys
from ffcv_bridge.loading.workers.array_refs import ArrayRef, put
from ffcv_bridge.loading.workers.buffers import SharedBuffers
from ffcv_bridge.loading.workers.pool import PickledChain, WorkerDied, Workers
from ffcv_bridge.loading.workers.worker import Reply, process_item
from ffcv_bridge.utils.errors import TransformError
from ffcv_bridge.utils.trees import copy_sample, map_leaves

_WORTH_SHARING = 1024  # Bytes. Smaller arrays are quicker to pickle.


@dataclass(frozen=True)
class CallHere(Task):
    """Makes the calls on the thread that runs the task."""

    chain: Chain
    work: SampleWork

    may_overwrite = False

    @property
    def placement(self) -> Placement:
        return Placement.STAGE if self.work.salts is None else Placement.CALLER

    def run(self, batch: InFlightBatch, value: object) -> object:
        value = self.work.prepare_inputs(value, batch.indices)
        memory, slots = self.work.allocate(batch, value)
        item = self.work.make_item(value, self.work.derive_keys(batch.keys), slots)
        with nullcontext() if self.work.salts is None else self.chain.preserving_rng_state():
            reply = process_item(self.chain, item, memory)
        return self.work.gather(batch, [reply], memory)


@dataclass(frozen=True)
class CallInWorkers(Task):
    """Makes the calls in worker processes, each on a share of the samples."""

    workers: Workers
    chain: PickledChain
    work: SampleWork

    placement = Placement.POOL
    may_overwrite = False

    def run(self, batch: InFlightBatch, value: object) -> Pending:
        buffers = self.workers.buffers
        inputs = self.work.prepare_inputs(value, batch.indices)
        memory, slots = self.work.allocate(batch, inputs)
        keys = self.work.derive_keys(batch.keys)
        base = buffers.find_offset(memory.ctypes.data)
        assert base is not None

        def send(rows: slice) -> Reply:
            kept = [memory]  # Alive until the worker is done, even if the epoch is abandoned.
            samples = map_leaves(lambda leaf: _share(leaf, buffers, kept), inputs[rows])
            part = self.work.make_item(samples, keys[rows], base + slots[rows])
            try:
                return self.workers.apply(self.chain, part, batch.stopped)
            except WorkerDied as death:
                ends = dict.fromkeys([self.work.sites[0], self.work.sites[-1]])
                raise TransformError(
                    f"A worker process died {death}, while it ran {' to '.join(ends)} on "
                    f"samples {batch.indices[rows].tolist()}.",
                    remedy="Iterating again starts a new one.",
                ) from None

        return batch.spread(send, lambda replies: self.work.gather(batch, replies, memory, base))


def _share(sample: object, buffers: SharedBuffers, kept: list[np.ndarray]) -> object:
    """Return a reference to a sample or batch in shared memory, copying it there if needed."""
    if not isinstance(sample, np.ndarray | torch.Tensor):
        return sample
    if ref := _find_ref(sample, buffers):
        return ref
    if isinstance(sample, np.ndarray) and sample.nbytes < _WORTH_SHARING:
        return sample
    memory = buffers.take_bytes(max(sample.nbytes, 1))
    kept.append(memory)
    copy = put(sample, memory, [(0, len(memory))])
    offset = buffers.find_offset(memory.ctypes.data)
    assert offset is not None
    return copy.shift(offset) if isinstance(copy, ArrayRef) else copy


def _find_ref(sample: np.ndarray | torch.Tensor, buffers: SharedBuffers) -> ArrayRef | None:
    """Return None unless the sample lies in shared memory, in a layout that `ArrayRef` has."""
    if isinstance(sample, np.ndarray):
        if not sample.flags.c_contiguous:
            return None
        interleaved = False
        offset = buffers.find_offset(sample.ctypes.data)
    else:
        interleaved = not sample.is_contiguous()
        if interleaved and not (sample.ndim >= 3 and sample.movedim(-3, -1).is_contiguous()):
            return None
        offset = buffers.find_offset(sample.data_ptr())
    if offset is None:
        return None
    return ArrayRef(offset, tuple(sample.shape), sample.dtype, interleaved)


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

    def run(self, batch: InFlightBatch, value: object, *others: object) -> Any:
        value = (value, *others) if others else value
        try:
            if self.salt is None:
                with threads_for(value):
                    return self.chain.apply(value, None)
            with self.chain.preserving_rng_state():
                return self._call_seeded(value, derive_step_keys(batch.keys[:1], self.salt).item())
        except CallFailed as failed:
            error = failed.__cause__ or failed
        raise make_step_error(self.site, error, describe_batch(batch))

    def _call_seeded(self, value: object, key: int) -> object:
        """Call the transform. Repeat the first call, seeded, if it created a new generator."""
        keys = [key] * len(self.chain)
        generators = self.chain.generators
        is_first = not (generators.is_library_code or generators.was_seeded)
        backup = copy_sample(value) if is_first else None
        result = self.chain.apply(value, keys)
        if generators.adopt_new() and is_first:
            return self.chain.apply(backup, keys)
        return result
