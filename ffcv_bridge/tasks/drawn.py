"""The task that takes only those samples to another task which have drawn it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffcv_bridge.kernels.frame import FRAME
from ffcv_bridge.kernels.machine import Program
from ffcv_bridge.runtime.job import Job, Pending, Task


@dataclass(frozen=True)
class RunOnDrawn:
    """For each choice on the way, `picks` has the program that draws, the turn and the option."""

    task: Task
    picks: Sequence[tuple[Program, int, int]]

    def run(self, job: Job, batch: Any) -> Any:
        frames, is_drawn = np.zeros(len(job.keys), FRAME), np.ones(len(job.keys), bool)
        frames["key"] = job.keys
        for program, turn, option in self.picks:
            program.run(frames)
            is_drawn &= frames["picks"][:, turn] == option
        if not (rows := np.flatnonzero(is_drawn).tolist()):
            return batch
        part = replace(job, indices=job.indices[rows], keys=job.keys[rows])
        results = self.task.run(part, [batch[row] for row in rows])
        if isinstance(results, Pending):
            return Pending(
                results.futures, lambda parts: _merge(batch, rows, results.finish(parts))
            )
        return _merge(batch, rows, results)


def _merge(batch: Any, rows: list[int], results: Any) -> Any:
    fits = not isinstance(batch, list) and type(results) is type(batch)
    if fits and (results.shape[1:], results.dtype) == (batch.shape[1:], batch.dtype):
        batch[rows] = results
        return batch
    samples = list(batch)
    for row, result in zip(rows, results, strict=True):
        samples[row] = result
    return samples
