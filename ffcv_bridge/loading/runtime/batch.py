"""The in-flight batch: the state of a batch while it loads, and the helpers that tasks use."""

import itertools
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.beton.reading.pages import Pages
from ffcv_bridge.compiler.kernels.vm.machine import Program
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.utils.errors import DataError
from ffcv_bridge.utils.futures import Future
from ffcv_bridge.utils.stopping import Stop

_serials = itertools.count()


@dataclass(frozen=True)
class Pending:
    """Work running on other threads. `finish` builds the task's result from the futures'."""

    futures: list[Future[Any]]
    finish: Callable[[list[Any]], object]


@dataclass
class InFlightBatch:
    """The samples of one batch, and the values that its steps have computed so far."""

    indices: np.ndarray
    keys: np.ndarray
    resources: Resources
    pages: Pages | None = None
    stopped: Stop = field(default_factory=Stop)  # Done once the batch is abandoned.
    number: int = 0  # Its index in the epoch.
    serial: int = field(default_factory=_serials.__next__)
    damaged: dict[int, DataError] = field(default_factory=dict)  # By row.
    shared_states: dict[int, Any] = field(default_factory=dict)  # By the id of the operation.

    values: dict[object, object] = field(default_factory=dict)  # By step.
    events: dict[object, list[torch.cuda.Event]] = field(
        default_factory=dict
    )  # CUDA events, by step.
    skipped: list[tuple[int, DataError]] = field(default_factory=list)  # With the sample's index.
    error: BaseException | None = None  # It is raised when the caller takes the batch.

    def __post_init__(self) -> None:
        self.requested = self.indices, self.keys  # Before any sample is skipped.

    def discard(self) -> None:
        """Pending values refer back to the batch, so its buffers would wait for a collection."""
        self.values.clear()

    def load_pages(self) -> None:
        """Wait until the batch's samples can be read."""
        assert self.pages is not None
        self.resolve(Pending(self.pages.start_batch(self.number), lambda _: None))

    def spread(
        self, work: Callable[[slice], object], finish: Callable[[list[Any]], object]
    ) -> Pending:
        """Start `work` on an equal share of the rows in each thread."""
        submit = partial(self.resources.threads.submit, self.serial)
        return Pending(list(map(submit, self._divide(work, len(self.indices)))), finish)

    def spread_kernels(
        self, work: Callable[[slice], object], finish: Callable[[], object], max_parts: int
    ) -> Pending:
        """A cheaper `spread`, for work that always ends and whose results are not needed."""
        future = self.resources.threads.submit_all(self.serial, self._divide(work, max_parts))
        return Pending([future], lambda _: finish())

    def spread_program(
        self,
        program: Program,
        frames: np.ndarray,
        size: int,
        finish: Callable[[], object],
        kept: object,
    ) -> Pending:
        """Start a program that reads and writes `size` bytes. `kept` stays alive until it ends."""
        threads = self.resources.threads
        future = threads.submit_program(self.serial, program, frames, size, self.stopped, kept)
        return Pending([future], lambda _: finish())

    def _divide(
        self, work: Callable[[slice], object], max_parts: int
    ) -> list[Callable[[], object]]:
        def run(rows: slice) -> Any:
            return None if self.stopped.done() else work(rows)

        count = len(self.indices)
        parts = min(self.resources.threads.count, count, max_parts)
        edges = [count * part // parts for part in range(parts + 1)]
        return [partial(run, slice(*pair)) for pair in itertools.pairwise(edges)]

    def resolve(self, result: object) -> Any:
        """Wait for a task's result. Raises `CancelledError` as soon as the batch is stopped."""
        if not isinstance(result, Pending):
            return result
        parts = []
        for future in result.futures:
            self.stopped.wait_for(future)
            if self.stopped.done():
                raise CancelledError
            parts.append(future.result())
        return result.finish(parts)
