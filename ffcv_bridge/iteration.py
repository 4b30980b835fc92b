"""The iterator that a loader returns, and the hook by which a trainer tells it the epoch."""

import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from ffcv_bridge.runtime.epoch import Epoch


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
        if (loader := self._loader()) is not None:
            loader._follow_trainer(epoch)
