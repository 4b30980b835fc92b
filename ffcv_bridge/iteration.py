"""The iterator that a loader returns, and the hook by which a trainer tells it the epoch."""

import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from ffcv_bridge.runtime.epoch import Epoch
from ffcv_bridge.sampling.orders import Sampled


class LoaderIterator(Iterator[tuple[Any, ...]]):
    """One epoch of a loader. Dropping it stops the loading."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader  # Kept alive, as the threads and workers end with it.
        self._epoch: Epoch | None = loader._start_epoch()
        self.is_started = False

    @property
    def indices(self) -> np.ndarray:
        """The samples in the last batch returned."""
        return np.zeros(0, np.int64) if self._epoch is None else self._epoch.indices

    @property
    def is_empty(self) -> bool:
        return self._epoch is not None and self._epoch.is_empty

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, ...]:
        if self._epoch is None:
            self._epoch = self._loader._start_epoch()
        self.is_started = True
        return next(self._epoch)

    def postpone(self) -> None:
        """Discard what was loaded. The first `next()` starts whichever epoch is then the next."""
        self.close()
        self._epoch = None

    def close(self) -> None:
        """Stop loading and let go of all batches."""
        if self._epoch is not None:
            self._epoch.close()


class TrainerHook:
    """A loader's `batch_sampler`. Lightning calls `batch_sampler.sampler.set_epoch`.

    It does so after it has made the iterator, and it may make a new loader for each epoch.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)

    @property
    def sampler(self) -> Self:
        return self

    def set_epoch(self, epoch: int) -> None:
        """The trainer is about to run `epoch`. A loader counts by itself, once it is in step."""
        if (loader := self._loader()) is None:
            return
        cursor, iterator = loader._cursor, loader._newest and loader._newest()
        waiting = iterator if iterator and not iterator.is_started else None
        is_new = not cursor.was_moved and loader.next_epoch == cursor.epochs_begun
        cursor.was_moved = True
        if isinstance(loader.traversal_order, Sampled):
            loader.traversal_order.note_trainers_epoch(epoch)
        # A state that was saved at an epoch's last batch leaves nothing of that epoch.
        is_at_end = waiting and waiting.is_empty and cursor.progress and cursor.progress.position
        if is_new and epoch > 0:  # Skip the epochs that other loaders have served.
            loader.next_epoch += epoch - (waiting is not None)
        elif not is_at_end:
            return
        cursor.move_to(loader.next_epoch)
        if waiting:
            waiting.postpone()
