"""Runs a task on only those samples that pick its option of a choice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffcv_bridge.kernels.vm.frame import FRAME
from ffcv_bridge.kernels.vm.machine import Program
from ffcv_bridge.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.runtime.tasks.base import Placement, Task


@dataclass(frozen=True)
class RunIfPicked(Task):
    """For each enclosing choice, `picks` has the program that draws, the turn and the option."""

    task: Task
    picks: Sequence[tuple[Program, int, int]]

    @property
    def placement(self) -> Placement:
        return self.task.placement

    def run(self, batch: InFlightBatch, value: Any) -> Any:
        frames, is_picked = np.zeros(len(batch.keys), FRAME), np.ones(len(batch.keys), bool)
        frames["key"] = batch.keys
        for program, turn, option in self.picks:
            program.run(frames)
            is_picked &= frames["picks"][:, turn] == option
        if not (rows := np.flatnonzero(is_picked).tolist()):
            return value
        part = replace(batch, indices=batch.indices[rows], keys=batch.keys[rows])
        results = self.task.run(part, [value[row] for row in rows])
        if isinstance(results, Pending):
            return Pending(
                results.futures, lambda parts: _merge(value, rows, results.finish(parts))
            )
        return _merge(value, rows, results)


def _merge(value: Any, rows: list[int], results: Any) -> Any:
    fits = not isinstance(value, list) and type(results) is type(value)
    if fits and (results.shape[1:], results.dtype) == (value.shape[1:], value.dtype):
        value[rows] = results
        return value
    samples = list(value)
    for row, result in zip(rows, results, strict=True):
        samples[row] = result
    return samples
