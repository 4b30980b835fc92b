"""The interpreter of plans, which takes a batch through the stages of a schedule."""

import dataclasses
import itertools
from concurrent.futures import CancelledError
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.schedule import Schedule, Stage
from ffcv_bridge.loading.runtime.streams import Streams
from ffcv_bridge.utils.trees import map_leaves


@dataclass(frozen=True)
class Interpreter:
    """Keeps no per-batch state, so the threads of all stages can use it at the same time."""

    schedule: Schedule
    streams: Streams = dataclasses.field(default_factory=Streams)
    skips_damage: bool = False

    def run(self, batch: InFlightBatch) -> Any:
        """Run all stages on this thread, and return the result of `finish`."""
        for stage in self.schedule.stages:
            self.run_stage(stage, batch)
        return self.finish(batch)

    def run_stage(self, stage: Stage, batch: InFlightBatch) -> None:
        """Run a stage's tasks, or start those that run on other threads. Never raises."""
        if batch.error is not None or batch.stopped.is_set():
            batch.discard()
            return
        pages = batch.pages if stage is self.schedule.stages[0] else None
        try:
            self._wait(batch)
            if pages is not None:
                self._load_pages(batch)
            if len(batch.indices):
                with nullcontext() if stage.is_on_caller else self.streams.use():
                    stage.run(batch, self.streams.track(batch))
            if pages is not None and pages.reuses_memory:
                self._wait(batch)
        except BaseException as error:
            # The traceback refers to the batch, a cycle that would keep an abandoned batch alive.
            batch.error = None if batch.stopped.is_set() else error
            batch.discard()

    def finish(self, batch: InFlightBatch) -> tuple[object, ...] | None:
        """Return the outputs, or None if no sample is left. Raises what any stage raised."""
        try:
            if batch.error is not None:
                raise batch.error
            self._wait(batch)
            if batch.stopped.is_set() or not len(batch.indices):
                return None
            return map_leaves(self.streams.track(batch).__getitem__, self.schedule.outputs)
        except CancelledError:
            return None
        finally:
            batch.discard()

    def _load_pages(self, batch: InFlightBatch) -> None:
        batch.load_pages()
        for field in self.schedule.fields:
            batch.damaged.update(field.find_damage(batch.indices, batch.pages))
        self._wait(batch)

    def _wait(self, batch: InFlightBatch) -> None:
        """Wait for pending work, then skip or report the samples that turned out to be damaged."""
        batch.values = {step: batch.resolve(value) for step, value in batch.values.items()}
        if not batch.damaged:
            return
        damaged = batch.damaged
        batch.damaged = {}
        if not self.skips_damage:
            raise damaged[min(damaged)]
        batch.skipped += [(int(batch.indices[row]), error) for row, error in damaged.items()]
        keep = np.isin(np.arange(len(batch.indices)), list(damaged), invert=True)
        batch.indices = batch.indices[keep]
        batch.keys = batch.keys[keep]
        batch.values = {step: _select_rows(value, keep) for step, value in batch.values.items()}


def _select_rows(value: Any, keep: np.ndarray) -> object:
    if isinstance(value, dict):
        return {name: _select_rows(part, keep) for name, part in value.items()}
    if isinstance(value, tuple):  # Views, or the arrays of a custom decoder.
        return tuple(_select_rows(part, keep) for part in value)
    return list(itertools.compress(value, keep)) if isinstance(value, list) else value[keep]
