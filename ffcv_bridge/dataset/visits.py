"""Which samples this rank visits in an epoch, and the key of each visit."""

import weakref
from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ffcv_bridge.adapters.generators import Generators
from ffcv_bridge.arguments import read_indices
from ffcv_bridge.dataset.orders import QuasiRandom
from ffcv_bridge.runtime.keys import count_repeats, derive_sample_keys, hash_name
from ffcv_bridge.runtime.ranks import find_rank


def read_sampler_seed(sampler: Any) -> int | None:
    """The seed that the user gave the sampler's `generator`, if it has one."""
    generator = getattr(sampler, "generator", None)
    return generator.initial_seed() if isinstance(generator, torch.Generator) else None


class Visits:
    """Cuts a loader's order into shards of one length, unless the order is a shard already."""

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.proxy(loader)
        whole = self._draw_order(0)
        self._first_length = len(whole)
        rank, ranks = (find_rank() or (0, 1)) if self._cuts else (0, 1)
        self.first = self._cut(self._even_out(whole, ranks), rank, ranks)

    def __len__(self) -> int:
        sampler, ranks = self._loader.sampler, self.find_rank()[1] if self._cuts else 1
        return self._count_each(
            len(sampler) if isinstance(sampler, Sized) else self._first_length, ranks
        )

    def find_rank(self) -> tuple[int, int]:
        """Return this loader's rank, and the number of ranks."""
        if not self._cuts:
            return self._find_own_rank() or (0, 1)
        if (found := find_rank()) is None:
            raise RuntimeError(
                "This loader has distributed=True, but there is no process group. Call "
                "torch.distributed.init_process_group() before you use it, or run under torchrun."
            )
        return found

    def draw(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples, and their keys."""
        (rank, ranks), order = self.find_rank(), self._draw_order(epoch)
        if self._cuts:
            whole = self._even_out(order, ranks)
            order, repeats = (
                self._cut(each, rank, ranks) for each in (whole, count_repeats(whole))
            )
        elif type(self._loader.sampler) is DistributedSampler:
            repeats = count_repeats(order)
        else:  # Other ranks may have the same samples, as in repeated augmentation.
            repeats = count_repeats(order) * ranks + rank
        return order, derive_sample_keys(self._loader.seed, epoch, order, repeats)

    @property
    def _cuts(self) -> bool:
        return self._loader.distributed and self._find_own_rank() is None

    def _find_own_rank(self) -> tuple[int, int] | None:
        sampler = getattr(self._loader.traversal_order, "sampler", None)
        rank, ranks = (getattr(sampler, name, None) for name in ("rank", "num_replicas"))
        return None if rank is None or ranks is None else (rank, ranks)

    def _draw_order(self, epoch: int) -> np.ndarray:
        """Whatever the order draws from is seeded, so all ranks and a resumed run see the same."""
        loader = self._loader
        if not len(loader.indices):
            return loader.indices
        generators = Generators(loader.sampler)
        own_seed = None if self._cuts else read_sampler_seed(loader.sampler)  # It may go by rank.
        with generators.preserved():
            generators.seed(hash_name(int(loader.seed), epoch, own_seed))
            order = loader.traversal_order.sample_order(epoch)
            return read_indices(order, int(loader.reader.num_samples), "The traversal order")

    def _count_each(self, count: int, ranks: int) -> int:
        return count // ranks if self._loader.drop_last else -(-count // ranks)

    def _even_out(self, order: np.ndarray, ranks: int) -> np.ndarray:
        """Drop what does not divide or, where nothing may be dropped, go on with the first."""
        return np.resize(order, self._count_each(len(order), ranks) * ranks)

    def _cut(self, entries: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        if isinstance(self._loader.traversal_order, QuasiRandom):  # So each reads its own pages.
            return np.split(entries, ranks)[rank]
        return np.ascontiguousarray(entries[rank::ranks])
