"""The iterator over one epoch.

Each stage has a thread, and queues pass batches between stages. A batch is admitted only when the
caller takes another, so no thread ever blocks on a full queue, and an abandoned epoch just stops.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np

from ffcv_bridge.adapters.calling.torch_state import default_torch_state
from ffcv_bridge.beton.reading.pages import Pages
from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.interpreter import Interpreter
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.runtime.schedule import Schedule, Stage
from ffcv_bridge.loading.runtime.streams import Streams
from ffcv_bridge.loading.sampling.resuming import Progress
from ffcv_bridge.utils.errors import DataError
from ffcv_bridge.utils.futures import Stop
from ffcv_bridge.utils.threads import join_threads
from ffcv_bridge.utils.undoing import Undo

Batch = tuple[object, ...]  # As the caller gets it, with an item for each output.
Queue = SimpleQueue[InFlightBatch | None]


class Epoch(Iterator[Batch]):
    """Yields a tuple for each `batch_size` of the samples in `order`, whose keys are `keys`.

    `on_damage` is called, on the caller's thread, for each sample that was left out. Without it a
    damaged sample is an error. `reload`, if given, refills a batch that lost samples.
    """

    def __init__(
        self,
        order: np.ndarray,
        keys: np.ndarray,
        progress: Progress,
        reload: Callable[[np.ndarray, np.ndarray], tuple[Batch, np.ndarray]] | None = None,
        *,
        batch_size: int,
        schedule: Schedule,
        storage: Storage,
        resources: Resources,
        batches_ahead: int,
        on_damage: Callable[[int, DataError], None] | None,
    ) -> None:
        self._order = order
        self._keys = keys
        self._batch_size = batch_size
        self._schedule = schedule
        self._resources = resources
        self.progress = progress
        self._on_damage = on_damage
        self._reload = reload
        self._waiting = iter(range(math.ceil(len(order) / batch_size)))  # Numbers of batches.
        self.indices = np.zeros(0, np.int64)  # The sample indices of the last batch returned.
        self.is_empty = not len(order)
        self._in_flight = 0
        self._stopped = Stop()
        self._interpreter = Interpreter(schedule, Streams(schedule.devices), on_damage is not None)
        # Queue i leads into stage i; the last leads to the caller.
        self._queues: list[Queue] = [SimpleQueue() for _ in range(len(schedule.stages) + 1)]
        threads = [
            threading.Thread(
                target=_serve,
                args=(self._interpreter, stage, *self._queues[number : number + 2]),
                name="ffcv-bridge-stage",
                daemon=True,
            )
            for number, stage in enumerate(schedule.stages)
            if not stage.is_on_caller
        ]
        # Ctrl-C can arrive at any line, so the finalizer is registered before anything starts, and
        # `close` leaves it in place until everything has stopped.
        cleanup = ExitStack()
        self._stopping = self._stopped, self._queues, threads, cleanup, os.getpid()
        self._finalizer = weakref.finalize(self, _stop, *self._stopping)
        self._pages: Pages | None = None
        try:
            pages = storage.open_pages(order, batch_size, schedule.fields, resources.readers)
            self._pages = cleanup.enter_context(pages)
            for thread in threads:
                thread.start()
            for _ in range(max(batches_ahead, 1)):
                self._admit()
        except BaseException:
            self.close()
            raise

    def __next__(self) -> Batch:
        if os.getpid() != self._resources.process:
            raise RuntimeError(
                "This iterator was made before the process forked, and its threads stayed in the "
                "parent. Call iter(loader) again in this process."
            )
        try:
            with Undo():
                while self._in_flight and not self._stopped.is_set():
                    if (batch := self._take()) is not None:
                        return batch
        except BaseException:
            self.close()
            raise
        if self._stopped.is_set() and not self.progress.is_finished:
            raise RuntimeError("This epoch was cut short by close() or an error. Start a new one.")
        self.progress.is_finished = True
        self.close()
        raise StopIteration

    @property
    def is_exhausted(self) -> bool:
        """Whether the last batch has been returned."""
        return not self._in_flight

    def close(self) -> None:
        """Stop loading and release all batches. Dropping the iterator does the same."""
        if self._finalizer.alive:
            _stop(*self._stopping)
            self._finalizer.detach()
        self._pages = None

    def _find_samples(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and keys of a batch, before any sample is skipped."""
        rows = slice(number * self._batch_size, (number + 1) * self._batch_size)
        return self._order[rows], self._keys[rows]

    def _admit(self) -> None:
        if (number := next(self._waiting, None)) is not None:
            samples = self._find_samples(number)
            batch = InFlightBatch(*samples, self._resources, self._pages, self._stopped, number)
            self._queues[0].put(batch)
            self._in_flight += 1

    def _take(self) -> Batch | None:
        """Return the next batch, or None if all of its samples were skipped."""
        for number, stage in enumerate(self._schedule.stages):
            if stage.is_on_caller and (batch := self._queues[number].get()):
                with default_torch_state():
                    self._interpreter.run_stage(stage, batch)
                self._queues[number + 1].put(batch)
        if (batch := self._queues[-1].get()) is None:
            return None
        outputs = self._interpreter.finish(batch)
        self._in_flight -= 1
        self._admit()
        if self._on_damage is not None:
            for index, error in batch.skipped:
                self._on_damage(index, error)
        self.indices = batch.indices
        indices, keys = self._find_samples(batch.number)
        if batch.skipped and self._reload is not None:
            outputs, self.indices = self._reload(indices, keys)
        self.progress.position += len(indices)
        return outputs


def _serve(interpreter: Interpreter, stage: Stage, inbox: Queue, outbox: Queue) -> None:
    interpreter.streams.select_device()
    while batch := inbox.get():
        interpreter.run_stage(stage, batch)
        outbox.put(batch)
        del batch


def _stop(
    stopped: Stop,
    queues: list[Queue],
    threads: list[threading.Thread],
    cleanup: ExitStack,
    process: int,
) -> None:
    if os.getpid() != process:
        return
    stopped.set()
    for queue in queues:
        queue.put(None)
    join_threads(threads)
    cleanup.close()
    for queue in queues:
        while not queue.empty():
            if batch := queue.get():
                batch.discard()
        queue.put(None)  # For a thread that was busy and missed the first None.
