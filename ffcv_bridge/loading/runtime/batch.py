"""The in-flight batch: the state of a batch while it loads, and the helpers that tasks use."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch

from ffcv_bridge.beton.reading.pages import Pages
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.utils.errors import DataError
from ffcv_bridge.utils.futures import Stop

Result = TypeVar("Result")

_serials = itertools.count()


@dataclass(frozen=True)
class Pending:
    """A task's value while other threads work on it."""

    # Call it once. It raises `CancelledError` as soon as the batch is stopped.
    wait: Callable[[], object]


@dataclass
class InFlightBatch:
    """The samples of one batch, and the values that its steps have computed so far."""

    indices: np.ndarray
    keys: np.ndarray
    resources: Resources
    pages: Pages | None = None
    stopped: Stop = field(default_factory=Stop)  # Set once the batch is abandoned.
    number: int = 0  # Its index in the epoch.
    serial: int = field(default_factory=_serials.__next__)  # Its priority: older batches go first.
    damaged: dict[int, DataError] = field(default_factory=dict)  # By row.
    shared_states: dict[int, Any] = field(default_factory=dict)  # By the id of the operation.

    values: dict[object, object] = field(default_factory=dict)  # By step.
    events: dict[object, list[torch.cuda.Event]] = field(default_factory=dict)  # By step.
    skipped: list[tuple[int, DataError]] = field(default_factory=list)  # With the sample's index.
    error: BaseException | None = None  # It is raised when the caller takes the batch.

    def discard(self) -> None:
        """Pending values refer back to the batch, so its buffers would wait for a collection."""
        self.values.clear()

    def select(self, rows: list[int] | np.ndarray) -> Self:
        """Return a batch of some of the samples, which keeps its own record of damaged rows."""
        return replace(self, indices=self.indices[rows], keys=self.keys[rows], damaged={})

    def load_pages(self) -> None:
        """Wait until the batch's samples can be read."""
        assert self.pages is not None
        for future in self.pages.start_batch(self.number):
            future.results(self.stopped)

    def locate(self, pointers: np.ndarray) -> np.ndarray:
        """Return each sample's address, given the file offsets of all samples of a field."""
        assert self.pages is not None
        return self.pages.locate(pointers[self.indices])

    def spread(
        self,
        work: Callable[[slice], Result],
        finish: Callable[[list[Result]], object] = list,
        max_parts: int | None = None,
    ) -> Pending:
        """Start `work` on an equal share of the rows in each thread. `finish` gets the results."""

        def run(rows: slice) -> Any:
            return None if self.stopped.is_set() else work(rows)

        count = len(self.indices)
        parts = min(self.resources.threads.count, count, max_parts or count)
        edges = [count * part // parts for part in range(parts + 1)]
        calls = [partial(run, slice(*pair)) for pair in itertools.pairwise(edges)]
        future = self.resources.threads.submit(self.serial, *calls)
        return Pending(lambda: finish(future.results(self.stopped)))

    def resolve(self, result: object) -> Any:
        """Return a task's value, after waiting for it if it is `Pending`."""
        return result.wait() if isinstance(result, Pending) else result
