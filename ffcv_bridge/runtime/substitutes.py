"""Keeps a rank's batches full when samples are left out, so that no other rank waits for it."""

from collections.abc import Callable, Set
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffcv_bridge.errors import DataError
from ffcv_bridge.runtime.epoch import Epoch
from ffcv_bridge.sampling.keys import derive_step_keys
from ffcv_bridge.sampling.resuming import Progress


@dataclass(frozen=True)
class Substitutes:
    """A damaged sample's key draws another of the shard, again and again until one is sound.

    The outcome is thus the same whether the damage was known before or has just been found.
    """

    shard: np.ndarray
    damaged: Set[int]  # It grows as epochs report to the loader.
    start_epoch: Callable[..., Epoch]

    def replace(self, indices: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples and keys with none that is known to be damaged."""
        damaged = np.array(list(self.damaged), indices.dtype)
        while (is_damaged := np.isin(indices, damaged)).any():
            if all(index in self.damaged for index in self.shard):
                raise DataError("Every sample of this rank is damaged. Write the dataset again.")
            keys = np.where(is_damaged, derive_step_keys(keys, 1), keys)
            indices = np.where(is_damaged, self.shard[keys % np.uint64(len(self.shard))], indices)
        return indices, keys

    def reload(self, indices: np.ndarray, keys: np.ndarray) -> tuple[Any, np.ndarray]:
        """Load a batch that came out short again. Returns it, and its samples."""
        while True:
            with closing(self.start_epoch(*self.replace(indices, keys), Progress(0))) as epoch:
                batch = next(epoch, None)
            if len(epoch.indices) == len(indices):
                return batch, epoch.indices
