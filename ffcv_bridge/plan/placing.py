"""Decides which process makes each library call. This is part of the synchronize pass."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ffcv_bridge.calling.calls import Call, Chain
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.ir.samples import find_kind, to_array
from ffcv_bridge.ir.spec import CPU
from ffcv_bridge.plan.actions import CallEach
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.graph import Step
from ffcv_bridge.runtime.tasks.base import Task
from ffcv_bridge.runtime.tasks.python import CallHere, CallInWorkers, SampleWork, SizeEstimate
from ffcv_bridge.trees import list_leaves
from ffcv_bridge.workers.array_refs import count_bytes
from ffcv_bridge.workers.pool import Unsendable


def place_calls(
    steps: Sequence[Step], is_collated: bool, context: Context
) -> Iterator[tuple[Sequence[Step], Task]]:
    """Yield parts of a chain of `CallEach` steps, each with its task.

    Calls are sent to workers. Those that cannot be sent run on the caller's thread. `is_collated`
    says whether the last result goes straight into a batch.
    """
    calls, work = _list_calls(steps), _describe_work(steps, is_collated)
    if context.storage is None:
        yield steps, CallHere(Chain(calls), replace(work, salts=None))
        return
    devices = [step.spec.device for step in (steps[0].source, *steps)]
    device = next((each for each in devices if each != CPU), CPU)
    if device == CPU:
        workers = context.resources.workers
        try:
            chain = workers.send(calls, context.resources.owner)
        except Unsendable as unsendable:
            if middle := len(steps) // 2:
                yield from place_calls(steps[:middle], False, context)
                yield from place_calls(steps[middle:], is_collated, context)
                return
            where = f"it runs in the main process, as {unsendable}"
            steps = [
                it.with_reason(f"{row.reason}; {where}") for it in steps for row in it.rows[:1]
            ] or steps
        else:
            yield steps, CallInWorkers(workers, chain, work)
            return
    yield steps, CallHere(Chain(calls, device), work)


def _list_calls(steps: Sequence[Step]) -> list[Call]:
    """Return the calls, without conversions where a result is passed on unchanged in the chain."""
    actions: list[CallEach] = [step.action for step in steps]
    return [
        replace(action.call, conversion=Conversion())
        if number and action.candidate and action.candidate.is_as_is
        else action.call
        for number, action in enumerate(actions)
    ]


def _describe_work(steps: Sequence[Step], is_collated: bool) -> SampleWork:
    spec = steps[-1].spec
    # Images in a tuple come out of shared memory as arrays, which is right only for collation.
    estimate = _estimate_size(steps) if spec.kind or is_collated else SizeEstimate()
    sites, salts = [step.entry.site for step in steps], [step.entry.salt for step in steps]
    givens = [(step.rows[0].given if step.rows else str(step.source.spec)) for step in steps]
    interleave = spec.layout == "chw" and spec.output.wants_interleaved
    return SampleWork(sites, givens, salts, estimate, interleave)


def _estimate_size(steps: Sequence[Step]) -> SizeEstimate:
    """Estimate the size of a result, either as a constant or in proportion to the input."""
    inputs, results, spec = list(steps[0].source.probe), steps[-1].probe, steps[-1].spec
    sizes = [count_bytes(result) for result in results]
    slack, alignment = (4096, 64) if spec.kind is None else (0, spec.dtype.itemsize)
    before, after = list(map(_find_size, inputs)), list(map(_find_size, results))
    if before != after and all(each == after[0] for each in after):
        return SizeEstimate(max(sizes) + slack, 0, alignment)
    growth = max(size / max(count_bytes(each), 1) for each, size in zip(inputs, sizes, strict=True))
    return SizeEstimate(slack, growth, alignment)


def _find_size(sample: Any) -> list[int]:
    """The lengths of the two longest axes, which are an image's height and width."""
    first = next(filter(find_kind, list_leaves(sample)), np.zeros(()))
    return sorted((to_array(first) if find_kind(first) == "pil" else first).shape)[-2:]
