"""Runs a task on only the samples that pick an option of a choice."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ffcv_bridge.compiler.codegen.picks import Picks, find_picked
from ffcv_bridge.loading.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.loading.runtime.tasks.base import Placement, Task


@dataclass(frozen=True)
class RunIfPicked(Task):
    task: Task
    picks: Picks

    @property
    def placement(self) -> Placement:
        return self.task.placement

    def run(self, batch: InFlightBatch, value: Any) -> object:
        if not (rows := np.flatnonzero(find_picked(self.picks, batch.keys)).tolist()):
            return value
        results = self.task.run(batch.select(rows), [value[row] for row in rows])
        if isinstance(results, Pending):
            return Pending(lambda: _merge(value, rows, results.wait()))
        return _merge(value, rows, results)


def _merge(value: Any, rows: list[int], results: Any) -> object:
    fits = not isinstance(value, list) and type(results) is type(value)
    if fits and (results.shape[1:], results.dtype) == (value.shape[1:], value.dtype):
        value[rows] = results
        return value
    samples = list(value)
    for row, result in zip(rows, results, strict=True):
        samples[row] = result
    return samples
