"""Replaces skipped samples to keep a rank's batches full, so that no other rank waits for it."""

from collections.abc import Callable, Set
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ffcv_bridge.loading.runtime.epoch import Batch, Epoch
from ffcv_bridge.loading.sampling.keys import derive_step_keys
from ffcv_bridge.loading.sampling.resuming import Progress
from ffcv_bridge.utils.errors import DataError


@dataclass(frozen=True)
class Substitutes:
    """Replaces a damaged sample with one drawn from the shard by its key, until one is undamaged.

    The result is thus the same whether the damage was known before or has just been found.
    """

    shard: np.ndarray
    damaged: Set[int]  # Grows as epochs report damage to the loader.
    start_epoch: Callable[..., Epoch]

    def replace(self, indices: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and keys, with substitutes for all samples known to be damaged."""
        damaged = np.array(list(self.damaged), indices.dtype)
        while (is_damaged := np.isin(indices, damaged)).any():
            if all(index in self.damaged for index in self.shard):
                remedy = "Write the dataset again."
                raise DataError("Every sample of this rank is damaged.", remedy=remedy)
            keys = np.where(is_damaged, derive_step_keys(keys, 1), keys)
            indices = np.where(is_damaged, self.shard[keys % np.uint64(len(self.shard))], indices)
        return indices, keys

    def reload(self, indices: np.ndarray, keys: np.ndarray) -> tuple[Batch, np.ndarray]:
        """Reload a batch that lost samples. Returns the full batch and its sample indices."""
        while True:
            with closing(self.start_epoch(*self.replace(indices, keys), Progress(0))) as epoch:
                batch = next(epoch, ())
            if len(epoch.indices) == len(indices):
                return batch, epoch.indices
