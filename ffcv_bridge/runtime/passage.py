"""Takes one batch through the stages, and holds its values and its failure in between."""

import itertools
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from typing import Any

import numpy as np

from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.errors import DataError
from ffcv_bridge.plan.synchronize import Stage
from ffcv_bridge.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.runtime.streams import Streams
from ffcv_bridge.trees import map_leaves


class Passage:
    def __init__(
        self,
        job: InFlightBatch,
        number: int,
        fields: Sequence[StoredField],
        skips_damage: bool,
        streams: Streams,
    ) -> None:
        self.wanted = job.indices, job.keys  # Before any sample is left out.
        self.skipped: list[tuple[int, DataError]] = []
        self.values: dict[int, Any] = {}
        self._job, self._number = job, number
        self._fields, self._skips_damage = fields, skips_damage
        self._streams = streams
        self._events: dict[int, list[Any]] = {}  # After which each value is ready on its device.
        self._error: BaseException | None = None

    @property
    def indices(self) -> np.ndarray:
        return self._job.indices

    def run(self, stage: Stage) -> None:
        """Do a stage's tasks, or start them where they run elsewhere. Never raises."""
        job = self._job
        if self._error is not None or job.stopped.done():
            return
        try:
            self._settle()
            if stage.reads_file:
                self._turn_pages()
            with nullcontext() if stage.on_caller else self._streams.use():
                for placed in stage.tasks if len(job.indices) else ():
                    result = placed.task.run(job, *map(self._read, placed.reads))
                    self.values[placed.writes] = result
                    if not isinstance(result, Pending):
                        self._events[placed.writes] = self._streams.record(result)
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
        return map_leaves(self._read, outputs)

    def _read(self, value: int) -> Any:
        self._streams.wait(self.values[value], self._events.get(value, []))
        return self.values[value]

    def _turn_pages(self) -> None:
        self._job.start_batch(self._number)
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
