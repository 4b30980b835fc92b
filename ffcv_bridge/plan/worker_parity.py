"""Checks that a chain of calls gives the same results in a worker as in the program.

A worker imports modules afresh, so it lacks whatever the program has patched or set in them.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ffcv_bridge.calling.calls import Call, Chain, merge_generators, share_generators
from ffcv_bridge.calling.torch_state import one_torch_thread
from ffcv_bridge.hashing import hash_name
from ffcv_bridge.plan.comparing import are_close
from ffcv_bridge.plan.context import Context
from ffcv_bridge.runtime.tasks.sample_work import SampleWork
from ffcv_bridge.undoing import Undo
from ffcv_bridge.workers.array_refs import take
from ffcv_bridge.workers.pool import PickledChain, WorkerDied, Workers
from ffcv_bridge.workers.worker import Reply, WorkItem, process_item

# The first check of a chain draws several times for each sample, to reach its rare branches.
_MAX_ROUNDS = 12
_MAX_SECONDS = 0.25
_NO_MEMORY = np.empty(0, np.uint8)


def differs_in_workers(
    context: Context,
    pickled: PickledChain,
    make_chain: Callable[[Sequence[Call]], Chain],
    calls: Sequence[Call],
    work: SampleWork,
    samples: list[Any],
) -> bool:
    """Whether workers repeatably give other results for the probe `samples` than this process."""

    def copy_chain() -> Chain:
        copies = [replace(it, transform=context.prober.copy(it.transform)) for it in calls]
        share_generators([each.transform for each in copies])  # As the originals do.
        return make_chain(merge_generators(copies))

    is_first = (key := tuple(work.sites)) not in context.compared
    context.compared.add(key)
    chain, remote = copy_chain(), pickled.copy()  # The calls may change the transforms' state.
    deadline = None
    for round_number in range(_MAX_ROUNDS if is_first else 1):
        item = _make_item(work, samples, round_number)
        if (there := _run_in_worker(context.resources.workers, remote, item)) is None:
            return False
        if not are_close(there, here := _run_here(chain, item)):
            is_repeatable = are_close(here, _run_here(copy_chain(), item))
            return is_repeatable and _repeats_in_new_worker(context, remote, item, there)
        deadline = deadline or time.monotonic() + _MAX_SECONDS
        if time.monotonic() > deadline:
            break
    return False


def _make_item(work: SampleWork, samples: list[Any], round_number: int) -> WorkItem:
    """Every sample gets every call, even one that it would have to pick in a choice."""
    keys = [
        [hash_name(round_number, row, position) for position in range(len(work.sites))]
        for row in range(len(samples))
    ]
    return WorkItem(samples, keys, [[]] * len(samples), False, work.result_sealing)


def _run_in_worker(workers: Workers, chain: PickledChain, item: WorkItem) -> Any:
    try:
        return _summarise(workers.apply(chain, item))
    except WorkerDied:  # The epoch reports it, if it happens there too.
        return None


def _repeats_in_new_worker(
    context: Context, chain: PickledChain, item: WorkItem, expected: Any
) -> bool:
    """A result that differs even between workers, such as a process id, shows nothing."""
    resources = context.resources
    with closing(Workers(1, resources.workers.buffers, resources.arrays)) as other:
        return are_close(_run_in_worker(other, chain, item), expected)


def _run_here(chain: Chain, item: WorkItem) -> Any:
    with chain.preserving_rng_state(), one_torch_thread(), _one_opencv_thread():
        return _summarise(process_item(chain, item, _NO_MEMORY))


def _summarise(reply: Reply) -> list[Any]:
    """Return the results, which end early if a call has failed."""
    return take(reply[0], _NO_MEMORY)


@contextmanager
def _one_opencv_thread() -> Iterator[None]:
    """OpenCV's rounding in nearest-neighbour warps depends on its thread count."""
    if (opencv := sys.modules.get("cv2")) is None:
        yield
        return
    with Undo() as undo:
        undo.add(opencv.setNumThreads, opencv.getNumThreads())
        opencv.setNumThreads(1)
        yield
