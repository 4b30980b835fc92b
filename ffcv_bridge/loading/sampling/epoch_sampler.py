"""Chooses this rank's samples for an epoch, and derives the random key of each."""

import hashlib
import weakref
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from ffcv_bridge.adapters.calling.generators import Generators, preserving_rng_state
from ffcv_bridge.adapters.calling.torch_state import default_torch_state
from ffcv_bridge.loading.sampling.accelerate import count_accelerate_ranks, move_padding_last
from ffcv_bridge.loading.sampling.agreement import check_agreement
from ffcv_bridge.loading.sampling.keys import count_repeats, derive_sample_keys
from ffcv_bridge.loading.sampling.orders import QuasiRandom, Sampled, is_builtin
from ffcv_bridge.loading.sampling.ranks import find_rank
from ffcv_bridge.utils.arguments import check_integer, read_indices
from ffcv_bridge.utils.ffcv_classes import extends_ffcv, name_ffcv_class
from ffcv_bridge.utils.hashing import hash_name
from ffcv_bridge.utils.undoing import Undo

if TYPE_CHECKING:
    from ffcv_bridge.loader import Loader

_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)


def read_sampler_seed(sampler: object) -> int | None:
    """Return the seed that the user gave the sampler's `generator`, if it has one."""
    generator = getattr(sampler, "generator", None)
    return generator.initial_seed() if isinstance(generator, torch.Generator) else None


@dataclass(frozen=True)
class Shards:
    """An epoch's sample order, with one row for each rank whose shard this process knows."""

    rows: np.ndarray
    sampler_rank: int  # The rank of the only row, if samplers may differ by rank. Otherwise 0.
    # Only under Accelerate: the real samples in all ranks' last batches, or 0 if none is padding.
    remainder: int | None = None

    def digest(self, position: int) -> str:
        """Return a hash of the samples that the ranks have consumed up to `position`."""
        consumed = np.ascontiguousarray(self.rows[:, :position], "<i8")
        return hashlib.sha256(consumed.reshape(-1).data).hexdigest()[:32]


def _is_padded(sampler: DistributedSampler[int]) -> bool:
    return isinstance(sampler.dataset, Sized) and sampler.total_size > len(sampler.dataset)


def _refresh_stock_order(order: Any) -> None:
    """Rebuild the tables that FFCV's orders derive from `indices` only at construction."""
    if name_ffcv_class(type(order)) == "QuasiRandom":
        order.prepare_data_structures()
    elif extends_ffcv(type(order), "Random", "Sequential") and order.distributed:
        old = order.sampler
        settings = old.num_replicas, old.rank, old.shuffle, old.seed
        order.sampler = DistributedSampler(order.indices, *settings)


class EpochSampler:
    """Splits a loader's order into shards of equal length, unless a sampler has done so."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = cast("Loader", weakref.proxy(loader))
        self._length: int | None = None  # The length of the last order that was drawn.
        self._is_restricted = False  # Whether a custom order must be checked against new `indices`.
        self.has_changed = False  # Whether the order or `indices` changed since the epoch began.
        self._record_settings()

    def __len__(self) -> int:
        self.follow_changes()
        order = self._loader.traversal_order
        ranks = self.find_rank()[1] if self._splits else 1
        if isinstance(sampler := self._sampler, Sized):
            return self._count_per_rank(len(sampler), ranks)
        if is_builtin(order) and self._find_preset_shard() is None:
            return self._count_per_rank(len(order.indices), ranks)
        if self._length is None:
            self._length = len(self._indices)  # In case the order calls len(loader) while drawing.
            self._draw_order(self._loader.next_epoch)
        return self._count_per_rank(self._length, ranks)

    def follow_changes(self) -> None:
        """Update the order for any loader attributes that were assigned since the last call."""
        loader = self._loader
        loader.batch_size = check_integer("batch_size", loader.batch_size, minimum=1)
        loader.seed = check_integer("seed", loader.seed)
        has_new_indices = loader.indices is not self._indices
        if has_new_indices:
            loader.indices = read_indices(loader.indices, int(loader.reader.num_samples))
        is_new_order = loader.traversal_order is not self._order
        if loader.sampler is not self._sampler and isinstance(loader.sampler, Iterable | None):
            assigned = loader.traversal_order if is_new_order else "sequential"
            loader._set_order(assigned, loader.sampler)
        elif is_new_order:
            loader._set_order(loader.traversal_order)
        order = loader.traversal_order
        if has_new_indices:
            order.indices = loader.indices
            _refresh_stock_order(order)
        if has_new_indices or order is not self._order:
            self._length = None
            self.has_changed = True
            self._is_restricted = not (is_new_order or is_builtin(order) or type(order) is Sampled)
        if loader.seed != self._seed:
            order.seed = loader.seed
        self._record_settings()

    def _record_settings(self) -> None:
        loader = self._loader
        self._order = loader.traversal_order
        self._indices = loader.indices
        self._seed = loader.seed
        self._sampler = self._order.sampler if isinstance(self._order, Sampled) else None

    def find_rank(self) -> tuple[int, int]:
        """Return this loader's rank, and the number of ranks."""
        if not self._splits:
            return self._find_preset_shard() or (0, 1)
        if (found := find_rank()) is None:
            raise RuntimeError(
                "This loader has distributed=True, but there is no process group. Call "
                "torch.distributed.init_process_group() before you use it, or run under torchrun."
            )
        return found

    def draw_first(self) -> np.ndarray:
        """Return this rank's samples in epoch 0. The process group need not exist yet."""
        rank, ranks = (find_rank() or (0, 1)) if self._splits else (0, 1)
        whole = self._make_divisible(self._draw_order(0), ranks)
        return np.ascontiguousarray(self._split(whole, ranks)[rank])

    def draw(self, epoch: int, position: int = 0) -> tuple[np.ndarray, np.ndarray, Shards]:
        """Return this rank's samples, their keys, and the shards that they were taken from.

        The epoch's batches start at `position`, if it is resumed.
        """
        self.follow_changes()
        rank, ranks = self.find_rank()
        order = self._draw_order(epoch)
        remainder = 0 if ranks == count_accelerate_ranks() else None
        if self._splits:
            whole = self._make_divisible(order, ranks)
            rows = self._split(whole, ranks)
            padding = len(whole) - len(order)
            all_repeats = count_repeats(whole)
            order = np.ascontiguousarray(rows[rank])
            repeats = self._split(all_repeats, ranks)[rank]
            if remainder is not None and padding > 0:
                last_batch_size = (rows.shape[1] - position - 1) % self._loader.batch_size + 1
                places = self._split(np.arange(len(whole)), ranks)
                own = move_padding_last(places, padding, last_batch_size)[rank]
                order = whole[own]
                repeats = all_repeats[own]
                remainder = ranks * last_batch_size - padding
            shards = Shards(rows, 0, remainder)
        else:
            shards = Shards(order[None], self._find_sampler_rank(), remainder)
            repeats = count_repeats(order)
            if ranks > 1 and type(self._sampler) is not DistributedSampler:
                repeats = repeats * ranks + rank  # Other ranks may have the same samples.
        return order, derive_sample_keys(self._loader.seed, epoch, order, repeats), shards

    def check_shards(self, epoch: int, shards: Shards) -> None:
        """Raise ValueError if the ranks together would get, or count, the wrong samples."""
        loader = self._loader
        if self._splits:
            name = f"{loader._fingerprint}/{type(self._order).__name__}/{epoch}"
            check_agreement(name, shards.rows)
        elif count_accelerate_ranks() > 1:
            self.require_sharding("Accelerate")
            sampler = self._sampler
            keeps_all = shards.remainder is not None and not loader.drop_last
            if keeps_all and isinstance(sampler, DistributedSampler) and _is_padded(sampler):
                raise ValueError(
                    "This DistributedSampler repeats samples to even out the ranks, and "
                    "Accelerate's gather_for_metrics would count them twice. Leave the sampler "
                    "out, and pass distributed=True."
                )

    def require_sharding(self, library: str) -> None:
        """Raise ValueError if the user may be counting on `library` to shard this loader."""
        if self._loader._distributed is None and self._find_preset_shard() is None:
            raise ValueError(
                f"{library} shards only a DataLoader, so every rank would get all of this loader's "
                "samples. Pass distributed=True to shard them, or distributed=False if each rank "
                "should get them all."
            )

    @property
    def _splits(self) -> bool:
        return self._loader.distributed and self._find_preset_shard() is None

    def _find_preset_shard(self) -> tuple[int, int] | None:
        sampler = getattr(self._loader.traversal_order, "sampler", None)
        rank, ranks = (getattr(sampler, name, None) for name in ("rank", "num_replicas"))
        return None if rank is None or ranks is None else (rank, ranks)

    def _find_sampler_rank(self) -> int:
        if is_builtin(self._order) and self._find_preset_shard() is None:
            return 0
        rank = getattr(getattr(self._order, "sampler", None), "rank", None)
        return rank if isinstance(rank, int) else (find_rank() or (0, 1))[0]

    def _draw_order(self, epoch: int) -> np.ndarray:
        loader = self._loader
        with Undo(), default_torch_state():
            order = self._sample_order(epoch) if len(loader.indices) else loader.indices
        if self._is_restricted and not np.isin(order, loader.indices).all():
            raise ValueError(
                f"{type(loader.traversal_order).__name__} lists samples that are no longer in the "
                "loader's `indices`. Assign a new `traversal_order` too."
            )
        self._length = len(order)
        return order

    def _sample_order(self, epoch: int) -> np.ndarray:
        """Seed every generator that the order uses, so that all ranks and resumed runs agree."""
        loader = self._loader
        order = self._order
        sampler = self._sampler
        is_from_torch = type(sampler).__module__.startswith("torch.utils.data.")
        is_stock = is_builtin(order) or name_ffcv_class(type(order)) is not None
        is_known = is_from_torch or type(sampler) in _LISTS or is_stock
        # Known samplers are not searched: `data_source` can be large, and only its length is used.
        generators = Generators(getattr(sampler, "generator", None) if is_known else sampler)
        own_seed = None if self._splits else read_sampler_seed(sampler)  # It may differ by rank.
        with preserving_rng_state([generators], redirects=is_known):
            generators.seed(hash_name(loader.seed, epoch, own_seed))
            count = int(loader.reader.num_samples)
            return read_indices(order.sample_order(epoch), count, "The traversal order")

    def _count_per_rank(self, count: int, ranks: int) -> int:
        return count // ranks if self._loader.drop_last else -(-count // ranks)

    def _make_divisible(self, order: np.ndarray, ranks: int) -> np.ndarray:
        """Make the length a multiple of `ranks`: truncate with `drop_last`, or else wrap around."""
        count = self._count_per_rank(len(order), ranks) * ranks
        return order[:count] if count <= len(order) else np.resize(order, count)

    def _split(self, entries: np.ndarray, ranks: int) -> np.ndarray:
        """Split `entries` into one row for each rank."""
        if isinstance(self._order, QuasiRandom):  # Ranks read separate pages.
            return entries.reshape(ranks, len(entries) // ranks)
        return entries.reshape(len(entries) // ranks, ranks).T
