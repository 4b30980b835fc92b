"""Checks that a chain of calls gives the same results in a worker as in the program.

A worker imports modules afresh, so it lacks whatever the program has patched or set in them.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ffcv_bridge.adapters.calling.calls import Call, Chain, merge_generators, share_generators
from ffcv_bridge.adapters.calling.torch_state import one_torch_thread
from ffcv_bridge.loading.plan.comparing import are_close
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.runtime.tasks.sample_work import SampleWork
from ffcv_bridge.loading.workers.array_refs import count_bytes, take
from ffcv_bridge.loading.workers.pool import PickledChain, Unsendable, WorkerDied, Workers
from ffcv_bridge.loading.workers.worker import Reply, WorkItem, process_item
from ffcv_bridge.utils.hashing import hash_name
from ffcv_bridge.utils.trees import copy_sample
from ffcv_bridge.utils.undoing import Undo

# The first check of a chain draws several times for each sample, to reach its rare branches.
_MAX_ROUNDS = 12
_MAX_SECONDS = 0.25
_MAX_BASELINE_BYTES = 64 << 20
_NO_MEMORY = np.empty(0, np.uint8)

MakeChain = Callable[[Sequence[Call]], Chain]


@dataclass(frozen=True)
class WorkerBaseline:
    """A chain, and what it gave for the probe samples both here and in a worker."""

    pickled: PickledChain
    make_chain: MakeChain
    calls: Sequence[Call]
    item: WorkItem
    results: list[object]

    def resend(self, context: Context) -> PickledChain | None:
        """Send the calls as they are now. Returns None unless they still give the same results.

        The workers need not run them again if they get the same pickle.
        """
        resources = context.resources
        try:
            pickled = resources.workers.send(self.calls, resources.owner, self.make_chain)
        except Unsendable:
            return None
        if _list_contents(pickled) != _list_contents(self.pickled):
            return None
        here = _run_here(_copy_chain(context, self.make_chain, self.calls), self.item)
        return pickled if are_close(here, self.results) else None


def differs_in_workers(
    context: Context,
    pickled: PickledChain,
    make_chain: MakeChain,
    calls: Sequence[Call],
    work: SampleWork,
    samples: list[object],
) -> bool:
    """Whether workers repeatably give other results for the probe `samples` than this process.

    If they give the same, the chain gets an entry in `context.baselines`.
    """
    copy_chain = partial(_copy_chain, context, make_chain, calls)
    is_first = (key := tuple(work.sites)) not in context.compared
    repeated = context.compared.setdefault(key, {0})
    chain = copy_chain()
    remote = context.resources.workers.copy(pickled)  # The calls may change the transforms' state.
    if count_bytes(samples) > _MAX_BASELINE_BYTES // 2:  # Each still gets its own draws.
        samples = [copy_sample(samples[0])] * len(samples)
    baseline = deadline = None
    for round_number in range(_MAX_ROUNDS) if is_first else sorted(repeated):
        item = _make_item(work, samples, round_number)
        if (there := _run_in_worker(context.resources.workers, remote, item)) is None:
            return False
        if not are_close(there, here := _run_here(chain, item)):
            repeated.add(round_number)
            is_repeatable = are_close(here, _run_here(copy_chain(), item))
            return is_repeatable and _repeats_in_new_worker(context, remote, item, there)
        if round_number == 0 and len(there) == len(samples):
            baseline = WorkerBaseline(pickled, make_chain, calls, item, there)
        deadline = deadline or time.monotonic() + _MAX_SECONDS
        if time.monotonic() > deadline:
            break
    distinct = list({id(sample): sample for sample in samples}.values())
    if baseline and count_bytes([distinct, baseline.results]) <= _MAX_BASELINE_BYTES:
        context.baselines[pickled] = baseline
    return False


def _copy_chain(context: Context, make_chain: MakeChain, calls: Sequence[Call]) -> Chain:
    copies = [replace(call, transform=context.prober.copy(call.transform)) for call in calls]
    share_generators([call.transform for call in copies])  # As the originals do.
    return make_chain(merge_generators(copies))


def _list_contents(chain: PickledChain) -> tuple[object, ...]:
    return chain.pickled.data, chain.pickled.regions, chain.process_state


def _make_item(work: SampleWork, samples: list[object], round_number: int) -> WorkItem:
    """Every sample gets every call, even one that it would have to pick in a choice."""
    keys = [
        [hash_name(round_number, row, position) for position in range(len(work.sites))]
        for row in range(len(samples))
    ]
    return WorkItem(samples, keys, [[]] * len(samples), False, work.result_pickling)


def _run_in_worker(workers: Workers, chain: PickledChain, item: WorkItem) -> list[object] | None:
    try:
        return _summarise(workers.apply(chain, item))
    except WorkerDied:  # The epoch reports it, if it happens there too.
        return None


def _repeats_in_new_worker(
    context: Context, chain: PickledChain, item: WorkItem, expected: object
) -> bool:
    """A result that differs even between workers, such as a process id, shows nothing."""
    resources = context.resources
    with closing(Workers(1, resources.workers.buffers, resources.arrays)) as other:
        return are_close(_run_in_worker(other, chain, item), expected)


def _run_here(chain: Chain, item: WorkItem) -> list[object]:
    with chain.preserving_rng_state(), one_torch_thread(), _one_opencv_thread():
        return _summarise(process_item(chain, item, _NO_MEMORY))


def _summarise(reply: Reply) -> list[object]:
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
