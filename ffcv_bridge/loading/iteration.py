"""The iterator that a loader returns, and the hook through which a trainer sets the epoch."""

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from ffcv_bridge.loading.runtime.epoch import Epoch
from ffcv_bridge.loading.sampling.accelerate import ActiveLoader
from ffcv_bridge.loading.sampling.orders import Sampled
from ffcv_bridge.loading.sampling.ranks import count_group_ranks

if TYPE_CHECKING:
    from ffcv_bridge.loader import Loader


class LoaderIterator(Iterator[tuple[Any, ...]]):
    """Iterates over one epoch of a loader. Loading stops when it is garbage-collected."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader  # Keeps the loader alive, and with it the threads and workers.
        self._accelerate: ActiveLoader | None = None
        self._epoch: Epoch | None = loader._start_epoch()
        self.is_started = False

    @property
    def indices(self) -> np.ndarray:
        """The indices of the samples in the last batch returned."""
        return np.zeros(0, np.int64) if self._epoch is None else self._epoch.indices

    @property
    def is_empty(self) -> bool:
        return self._epoch is not None and self._epoch.is_empty

    def __next__(self) -> tuple[Any, ...]:
        if self._epoch is None:
            self._epoch = self._loader._start_epoch()
        if not self.is_started:
            self._enter_accelerate(self._epoch)
        self.is_started = True
        try:
            batch = next(self._epoch)
        except BaseException:
            self.close()
            raise
        if self._accelerate is not None:
            self._accelerate.end_of_dataloader = self._epoch.is_exhausted
        return batch

    def postpone(self) -> None:
        """Discard the prefetched batches, and defer choosing the epoch to the first `next()`."""
        self.close()
        self._epoch = None

    def close(self) -> None:
        """Stop loading and release all batches."""
        if self._epoch is not None:
            self._epoch.close()
        if self._accelerate is not None:
            self._accelerate.remove()

    def _enter_accelerate(self, epoch: Epoch) -> None:
        shards = epoch.progress.shards
        if shards is not None and shards.remainder is not None:
            self._accelerate = ActiveLoader(shards.remainder)
            weakref.finalize(self, self._accelerate.remove).atexit = False
            self._accelerate.add()


class TrainerHook:
    """A loader's `batch_sampler`. Lightning calls `batch_sampler.sampler.set_epoch`.

    Lightning calls it after creating the iterator, and may create a new loader for each epoch.
    """

    def __init__(self, loader: "Loader") -> None:
        self._loader = weakref.ref(loader)

    @property
    def sampler(self) -> Self:
        return self

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A Loader has no batch sampler from which to build a DataLoader, as Accelerate's "
            "skip_first_batches does. It resumes by itself: call "
            "accelerator.register_for_checkpointing(loader) before save_state and load_state, or "
            "use loader.state_dict() and loader.load_state_dict(), and then iterate over it."
        )

    __len__ = __iter__

    def set_epoch(self, epoch: int) -> None:
        """Align the loader with the trainer's `epoch`. Once aligned, it counts epochs itself."""
        if (loader := self._loader()) is None:
            return
        if count_group_ranks() > 1:
            loader._epoch_sampler.require_sharding("Lightning")
        cursor = loader._cursor
        iterator = loader._newest and loader._newest()
        pending = iterator if iterator and not iterator.is_started else None
        is_new = not cursor.was_moved and loader.next_epoch == cursor.epochs_begun
        cursor.was_moved = True
        if isinstance(loader.traversal_order, Sampled):
            loader.traversal_order.record_trainer_epoch(epoch)
        # A state that was saved at an epoch's last batch resumes to an empty epoch.
        is_at_end = pending and pending.is_empty and cursor.progress and cursor.progress.position
        if is_new and epoch > 0:  # Skip the epochs that other loaders have served.
            loader.next_epoch += epoch - (pending is not None)
        elif not is_at_end:
            return
        cursor.move_to(loader.next_epoch)
        if pending:
            pending.postpone()
