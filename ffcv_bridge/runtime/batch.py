"""One batch on its way through the plan, and what tasks can ask of it."""

import itertools
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ffcv_bridge.dataset.pages import Pages
from ffcv_bridge.errors import DataError
from ffcv_bridge.runtime.resources import Resources

_serials = itertools.count()


@dataclass(frozen=True)
class Pending:
    """Work that is under way elsewhere. `finish` makes the task's result of its parts."""

    futures: list[Future[Any]]
    finish: Callable[[list[Any]], Any]


@dataclass
class InFlightBatch:
    indices: np.ndarray
    keys: np.ndarray
    resources: Resources
    pages: Pages | None = None
    stopped: Future[None] = field(default_factory=Future)  # Done once nobody wants the batch.
    serial: int = field(default_factory=_serials.__next__)
    damaged: dict[int, DataError] = field(default_factory=dict)  # By row.
    shared_states: dict[int, Any] = field(default_factory=dict)  # By the id of the operation.

    def start_batch(self, number: int) -> None:
        """Wait until the batch's samples can be read. `number` is its place in the epoch."""
        assert self.pages is not None
        self.resolve(Pending(self.pages.start_batch(number), lambda _: None))

    def spread(
        self,
        work: Callable[[slice], Any],
        finish: Callable[[list[Any]], Any],
        most_parts: int | None = None,
    ) -> Pending:
        """Start `work` on an equal share of the rows in each thread."""
        threads = self.resources.threads
        count = len(self.indices)
        parts = min(threads.count, count, most_parts or count)
        edges = [count * part // parts for part in range(parts + 1)]

        def start(rows: slice) -> Future[Any]:
            return threads.submit(self.serial, lambda: None if self.stopped.done() else work(rows))

        return Pending([start(slice(*pair)) for pair in itertools.pairwise(edges)], finish)

    def resolve(self, result: Any) -> Any:
        """Wait for a task's result. Raises `CancelledError` as soon as the job is stopped."""
        if not isinstance(result, Pending):
            return result
        parts = []
        for future in result.futures:
            if not future.done():
                wait([future, self.stopped], return_when=FIRST_COMPLETED)
            if self.stopped.done():
                raise CancelledError
            parts.append(future.result())
        return result.finish(parts)


class Task(Protocol):
    """A unit of work on a batch.

    A batch is an array or a tensor. Between tasks that work on single samples it may instead be a
    list, where the samples differ in size or are not arrays. A task may overwrite its inputs.
    """

    def run(self, job: InFlightBatch, /, *inputs: Any) -> Any:
        """Return the result, or a `Pending` for it."""
