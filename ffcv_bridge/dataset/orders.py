"""The order in which an epoch visits the samples."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from ffcv.loader.loader import ORDER_MAP, OrderOption
from ffcv.traversal_order import QuasiRandom as StockQuasiRandom
from ffcv.traversal_order.base import TraversalOrder

from ffcv_bridge.arguments import read_indices
from ffcv_bridge.dataset.checks import refuse_file

_LONGEST_REPLAY = 100  # Epochs.


class QuasiRandom(StockQuasiRandom):
    """FFCV's order, as a function of seed and epoch, which resuming needs.

    FFCV shuffles one table over and over, so an epoch's order depends on all before it. We replay
    those shuffles, and start from the unshuffled table again now and then to keep that short.
    """

    def __init__(self, loader: Any) -> None:
        if len(np.unique(loader.indices)) < len(loader.indices):
            raise ValueError(
                "QUASI_RANDOM cannot repeat a sample. Use RANDOM, or distinct indices."
            )
        super().__init__(loader)
        self._unshuffled = self.page_to_samples_array.copy()
        self._last: tuple[int, int, np.ndarray] | None = None
        is_listed = np.arange(self._unshuffled.shape[1]) < self.page_sizes[:, None]
        if not np.array_equal(np.sort(self._unshuffled[is_listed]), np.sort(self.indices)):
            raise refuse_file(loader.fname, "its allocation table does not give each sample a page")

    def sample_order(self, epoch: int) -> np.ndarray:
        first = epoch - epoch % _LONGEST_REPLAY
        if self._last is None or self._last[0] != self.seed or not first <= self._last[1] <= epoch:
            self.page_to_samples_array[:] = self._unshuffled
            # FFCV's loader asks for the first order twice.
            self._last = self.seed, first - 1, super().sample_order(first)
        for number in range(self._last[1] + 1, epoch + 1):
            self._last = self.seed, number, super().sample_order(number)
        return self._last[2]


class DistributedRandom(TraversalOrder):
    """The shuffle that FFCV's ranks take their shards from, which is `DistributedSampler`'s."""

    def sample_order(self, epoch: int) -> np.ndarray:
        generator = torch.Generator().manual_seed(self.seed + epoch)
        return self.indices[torch.randperm(len(self.indices), generator=generator).numpy()]


class Sampled(TraversalOrder):
    """What a torch `Sampler` yields, taken as positions in `indices`."""

    def __init__(self, loader: Any, sampler: Any) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
            raise ValueError(
                f"sampler must be iterable again at each epoch, which {sampler!r:.60} is not. "
                "Pass a torch Sampler, or a list."
            )
        super().__init__(loader)
        self.sampler = sampler
        self._told: int | None = 0  # The epoch that we gave it, until the user gives it another.

    def sample_order(self, epoch: int) -> np.ndarray:
        if self._told is None or getattr(self.sampler, "epoch", self._told) != self._told:
            self._told = None
        elif hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
            self._told = epoch
        pool = "it yields positions in `indices`, which"
        return self.indices[
            read_indices(list(self.sampler), len(self.indices), "The sampler", pool)
        ]


class _Alone:
    """The loader as an order sees it. Orders list all samples, and we cut the shards."""

    distributed = False

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.proxy(loader)  # So that a dropped loader ends its workers at once.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)


def make_order(loader: Any, order: Any, sampler: Any) -> Any:
    """Return the `TraversalOrder` for the loader's arguments."""
    if sampler is not None:
        if order is not OrderOption.SEQUENTIAL:
            raise ValueError("sampler and order both set the order. Leave one of them out.")
        return Sampled(_Alone(loader), sampler)
    if isinstance(order, TraversalOrder):
        return order
    if isinstance(order, OrderOption):
        own: dict[Any, type] = {OrderOption.QUASI_RANDOM: QuasiRandom}
        own |= {OrderOption.RANDOM: DistributedRandom} if loader.distributed else {}
        order = (ORDER_MAP | own)[order]
    if not (isinstance(order, type) and issubclass(order, TraversalOrder)):
        raise ValueError(
            "order must be one of ffcv.loader.OrderOption or a subclass of TraversalOrder, "
            f"not {order!r}. A torch Sampler goes in sampler=."
        )
    return order(_Alone(loader))
