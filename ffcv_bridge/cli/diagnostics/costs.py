"""Measures the time that each step of a plan takes on one core."""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ffcv_bridge.cli.diagnostics.planning import open_context
from ffcv_bridge.lazy.log import Log
from ffcv_bridge.lazy.records import Record
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.explain import explain_row, list_rows
from ffcv_bridge.loading.plan.graph import Row, Step
from ffcv_bridge.loading.plan.infer.traversal import infer
from ffcv_bridge.loading.plan.parse.pipelines import parse
from ffcv_bridge.loading.plan.passes import make_schedule
from ffcv_bridge.loading.plan.select.selection import select
from ffcv_bridge.loading.plan.synchronize import synchronize
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.interpreter import Interpreter
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.loading.runtime.tasks.picked import RunIfPicked
from ffcv_bridge.loading.runtime.tasks.python import CallHere
from ffcv_bridge.loading.sampling.keys import derive_sample_keys
from ffcv_bridge.utils.explanation import PlannedStep

_ROUNDS = 3  # Timed rounds, after a first round that compiles.


@dataclass(frozen=True)
class _Timed(Task):
    task: Task
    seconds: list[float]

    def run(self, batch: InFlightBatch, *inputs: object) -> object:
        start = time.perf_counter()
        result = batch.resolve(self.task.run(batch, *inputs))
        self.seconds.append(time.perf_counter() - start)
        return result


def measure_costs(
    path: Path, pipelines: Mapping[str, object], indices: np.ndarray
) -> list[tuple[PlannedStep, float]]:
    """Return each step with its seconds per sample. Steps run unfused, on their real inputs."""
    seconds: dict[Hashable, list[float]] = defaultdict(list)
    logs: dict[Hashable, Log] = defaultdict(lambda: Log(is_timing=True))

    def add_timer(step: Step, inputs: tuple[Step, ...]) -> Step:
        key = step.rows and _identify(step.rows[0].entry)
        task = step.action.task if isinstance(step.action, RunIfPicked) else step.action
        if isinstance(task, CallHere) and isinstance(task.chain, Record):
            task.chain.logs[0] = logs[key]
        return replace(step, inputs=inputs, action=_Timed(step.task, seconds[key]))

    with open_context(path, pipelines, len(indices)) as (specs, context):
        storage = context.storage
        resources = context.resources
        assert storage is not None
        inferred = infer(parse(specs, storage.fields), context)
        # With no storage in the context, no step is sent to a worker.
        unfused = synchronize(select(inferred, context, False), replace(context, storage=None))
        interpreter = Interpreter(make_schedule(unfused.rewrite(add_timer)))
        with storage.open_pages(indices, len(indices), (), resources.readers) as pages:
            for number in range(_ROUNDS + 1):
                if number == 1:
                    for times in seconds.values():
                        times.clear()
                    for log in logs.values():
                        log.seconds.clear()
                keys = derive_sample_keys(0, number, indices, np.arange(len(indices)))
                interpreter.run(InFlightBatch(indices, keys, resources, pages))
        rows = list_rows(select(inferred, context))

    def total(row: Row) -> float:
        """The time of the user's own code excludes that of the transforms inside it."""
        key = _identify(row.entry)
        inner = logs[key].seconds
        return inner[row.inner.name] if row.inner else sum(seconds[key]) - sum(inner.values())

    timed = [row for row in rows if _identify(row.entry) in seconds]
    return [(explain_row(row), total(row) / (_ROUNDS * len(indices))) for row in timed]


def _identify(entry: Entry) -> Hashable:
    """Return a key that all turns of a choice's child share, as the child is listed only once."""
    return entry.site, entry.origin, tuple(n for place, n in enumerate(entry.path) if place % 3)
