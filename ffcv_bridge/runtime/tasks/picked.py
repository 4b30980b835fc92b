"""Finds the samples that pick an option of a choice, and runs a task on only those."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffcv_bridge.codegen.control_flow import draw_picks
from ffcv_bridge.ir.descriptions import Pick
from ffcv_bridge.kernels.vm.frame import FRAME
from ffcv_bridge.kernels.vm.machine import Program
from ffcv_bridge.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.runtime.tasks.base import Placement, Task

# For each enclosing choice: the program that draws, the turn and the option.
Picks = Sequence[tuple[Program, int, int]]


def make_picks(picks: Sequence[Pick]) -> Picks:
    return [(Program([draw_picks(it.choice, it.salt)]), it.turn, it.option) for it in picks]


def find_picked(picks: Picks, keys: np.ndarray) -> np.ndarray:
    """Return, for each sample's key, whether that sample makes all the picks."""
    frames, is_picked = np.zeros(len(keys), FRAME), np.ones(len(keys), bool)
    frames["key"] = keys
    for program, turn, option in picks:
        program.run(frames)
        is_picked &= frames["picks"][:, turn] == option
    return is_picked


@dataclass(frozen=True)
class RunIfPicked(Task):
    task: Task
    picks: Picks

    @property
    def placement(self) -> Placement:
        return self.task.placement

    def run(self, batch: InFlightBatch, value: Any) -> Any:
        if not (rows := np.flatnonzero(find_picked(self.picks, batch.keys)).tolist()):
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
