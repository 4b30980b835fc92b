"""Takes one batch through the stages, and holds its values and its failure in between."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.errors import DataError
from ffcv_bridge.plan.synchronize import Stage
from ffcv_bridge.runtime.job import Job
from ffcv_bridge.runtime.slots import map_leaves


class Passage:
    def __init__(
        self, job: Job, number: int, fields: Sequence[StoredField], skips_damage: bool
    ) -> None:
        self.wanted = job.indices, job.keys  # Before any sample is left out.
        self.skipped: list[tuple[int, DataError]] = []
        self.values: dict[int, Any] = {}
        self._job, self._number = job, number
        self._fields, self._skips_damage = fields, skips_damage
        self._error: BaseException | None = None

    @property
    def indices(self) -> np.ndarray:
        return self._job.indices

    def run(self, stage: Stage, scope: Callable[[Any], AbstractContextManager[None]]) -> None:
        """Do a stage's tasks, or start them where they run elsewhere. Never raises."""
        job = self._job
        if self._error is not None or job.stopped.done():
            return
        try:
            self._settle()
            if stage.reads_file:
                self._turn_pages()
            with scope(self.values):
                for placed in stage.tasks if len(job.indices) else ():
                    inputs = [self.values[value] for value in placed.reads]
                    self.values[placed.writes] = placed.task.run(job, *inputs)
                    for value in placed.frees:
                        del self.values[value]
            if stage.reads_file and job.pages is not None and job.pages.are_recycled:
                self._settle()
        except BaseException as error:
            # Its traceback leads back here, so it would keep an abandoned batch until a collection.
            self._error = None if job.stopped.done() else error

    def finish(self, outputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Return the batch, or None if no sample is left in it. Raises what any stage raised."""
        try:
            if self._error is not None:
                raise self._error
            self._settle()
        except CancelledError:
            return None
        if self._job.stopped.done() or not len(self._job.indices):
            return None
        return map_leaves(self.values.__getitem__, outputs)

    def _turn_pages(self) -> None:
        if self._job.pages is not None:
            self._job.pages.start_batch(self._number)
        for field in self._fields:
            self._job.damaged.update(field.find_damage(self._job.indices))
        self._settle()

    def _settle(self) -> None:
        """Wait for what was started, then deal with the samples that turned out damaged."""
        job = self._job
        self.values = {name: job.resolve(value) for name, value in self.values.items()}
        if not job.damaged:
            return
        damaged, job.damaged = job.damaged, {}
        if not self._skips_damage:
            raise damaged[min(damaged)]
        self.skipped += [(int(job.indices[row]), error) for row, error in damaged.items()]
        keep = np.isin(np.arange(len(job.indices)), list(damaged), invert=True)
        job.indices, job.keys = job.indices[keep], job.keys[keep]
        self.values = {name: _select(value, keep) for name, value in self.values.items()}


def _select(batch: Any, keep: np.ndarray) -> Any:
    if isinstance(batch, tuple):  # Views, or the arrays of a custom decoder.
        return tuple(_select(part, keep) for part in batch)
    return list(itertools.compress(batch, keep)) if isinstance(batch, list) else batch[keep]
