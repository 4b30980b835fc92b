"""The iterator over one epoch.

Each stage has a thread, and batches pass from one to the next through queues. A batch enters only
when the caller takes another, so no thread ever waits for room, and an abandoned epoch just stops.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self

import numpy as np

from ffcv_bridge.dataset.storage import Pages, Storage
from ffcv_bridge.errors import DataError
from ffcv_bridge.plan.synchronize import Schedule, Stage
from ffcv_bridge.runtime.job import Job
from ffcv_bridge.runtime.passage import Passage
from ffcv_bridge.runtime.resources import Resources
from ffcv_bridge.runtime.streams import Streams
from ffcv_bridge.runtime.threads import join_threads

Batch = tuple[np.ndarray, np.ndarray]  # Its samples, and their keys.
Lane = SimpleQueue[Passage | None]


@dataclass
class Progress:
    """How far the caller has got in an epoch."""

    epoch: int
    position: int = 0  # In the epoch's order.
    is_finished: bool = False


class Epoch(Iterator[tuple[Any, ...]]):
    """Yields a tuple for each batch of indices and keys.

    `on_damage` is called, on the caller's thread, for each sample that was left out. Without it a
    damaged sample is an error. `reload` then makes up for the batch that came out short.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        progress: Progress,
        reload: Callable[[np.ndarray, np.ndarray], tuple[Any, np.ndarray]] | None = None,
        *,
        schedule: Schedule,
        storage: Storage,
        resources: Resources,
        batches_ahead: int,
        on_damage: Callable[[int, DataError], None] | None,
        owner: object,
    ) -> None:
        self._owner = owner  # Kept alive, as the threads and workers end with it.
        self._schedule, self._resources = schedule, resources
        self._progress, self._on_damage, self._reload = progress, on_damage, reload
        self._waiting = deque(enumerate(batches))
        self.indices = np.zeros(0, np.int64)  # Of the samples in the last batch returned.
        self._in_flight = 0
        self._is_over = False
        self._stopped: Future[None] = Future()
        self._streams = Streams(schedule.devices)
        # Lane i leads into stage i; the last leads to the caller.
        self._lanes: list[Lane] = [SimpleQueue() for _ in range(len(schedule.stages) + 1)]

        cleanup = ExitStack()
        self._pages: Pages | None = None
        if batches:
            self._pages = cleanup.enter_context(storage.open_pages([each for each, _ in batches]))
        threads = [
            threading.Thread(
                target=_serve,
                args=(stage, *self._lanes[number : number + 2], self._streams),
                name="ffcv-bridge-stage",
                daemon=True,
            )
            for number, stage in enumerate(schedule.stages)
            if not stage.on_caller
        ]
        for thread in threads:
            thread.start()
        stopping = self._stopped, self._lanes, threads, cleanup, os.getpid()
        self._stop = weakref.finalize(self, _stop, *stopping)
        for _ in range(max(batches_ahead, 1)):
            self._admit()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, ...]:
        try:
            while self._in_flight and not self._stopped.done():
                if (batch := self._take()) is not None:
                    return batch
        except BaseException:
            self.close()
            raise
        if self._stopped.done() and not self._is_over:
            raise RuntimeError("This epoch was cut short by close() or an error. Start a new one.")
        self._is_over = self._progress.is_finished = True
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Stop loading and let go of all batches. Dropping the iterator does the same."""
        self._stop()
        self._pages = None

    def _admit(self) -> None:
        if self._waiting:
            number, (indices, keys) = self._waiting.popleft()
            job = Job(indices, keys, self._resources, self._pages, self._stopped)
            skips = self._on_damage is not None
            self._lanes[0].put(Passage(job, number, self._schedule.fields, skips))
            self._in_flight += 1

    def _take(self) -> tuple[Any, ...] | None:
        """Return the next batch, or None if all of its samples were left out."""
        for number, stage in enumerate(self._schedule.stages):
            if stage.on_caller and (passage := self._lanes[number].get()):
                passage.run(stage, self._streams.share)
                self._lanes[number + 1].put(passage)
        if (passage := self._lanes[-1].get()) is None:
            return None
        batch = passage.finish(self._schedule.outputs)
        self._streams.hand_over(batch)
        self._in_flight -= 1
        self._admit()
        if self._on_damage is not None:
            for index, error in passage.skipped:
                self._on_damage(index, error)
        self.indices = passage.indices
        if passage.skipped and self._reload is not None:
            batch, self.indices = self._reload(*passage.wanted)
        self._progress.position += len(passage.wanted[0])
        return batch


def _serve(stage: Stage, inbox: Lane, outbox: Lane, streams: Streams) -> None:
    while passage := inbox.get():
        passage.run(stage, streams.use)
        outbox.put(passage)
        del passage


def _stop(
    stopped: Future[None],
    lanes: list[Lane],
    threads: list[threading.Thread],
    cleanup: ExitStack,
    process: int,
) -> None:
    if os.getpid() != process:
        return
    stopped.set_result(None)
    for lane in lanes:
        lane.put(None)
    join_threads(threads)
    cleanup.close()
    for lane in lanes:
        while not lane.empty():
            lane.get()
        lane.put(None)  # For a thread that was too busy to see the first.
