"""Traversal orders: resumable versions of FFCV's, and an adapter for torch samplers."""

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from ffcv import traversal_order as stock
from ffcv.loader.loader import OrderOption
from ffcv.traversal_order.base import TraversalOrder
from ffcv.traversal_order.quasi_random import generate_order_inner
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ffcv_bridge.beton.reading.checks import refuse_file
from ffcv_bridge.beton.reading.managers import list_samples_by_page
from ffcv_bridge.compiler.kernels.vm.jit import call_with_arrays
from ffcv_bridge.utils.arguments import read_indices
from ffcv_bridge.utils.hashing import hash_name
from ffcv_bridge.utils.locks import make_global_lock
from ffcv_bridge.utils.threads import run_on_new_thread

_MAX_REPLAY = 100  # In epochs. See `QuasiRandom`.
_TABLES = ("_last", "_unshuffled", "page_sizes", "page_to_samples_array")
_replay_lock = make_global_lock()  # After Ctrl-C, an earlier replay may still be running.


class Random(stock.Random):
    """FFCV's random order, extended to negative seeds, for which FFCV's fails."""

    def sample_order(self, epoch: int) -> np.ndarray:
        seed = self.seed + epoch
        return np.random.default_rng(seed % 2**64 if seed < 0 else seed).permutation(self.indices)


class QuasiRandom(stock.QuasiRandom):
    """FFCV's quasi-random order, made a function of seed, epoch and batch size for resuming.

    FFCV reshuffles one table in place, so an epoch's order depends on all earlier epochs. We replay
    those shuffles, and restart from the unshuffled table periodically to keep the replay short.
    """

    def __init__(self, loader: Any) -> None:
        TraversalOrder.__init__(self, loader)  # FFCV's would build a set for each page and sample.
        if not len(loader.reader.alloc_table):
            raise ValueError("QUASI_RANDOM needs a dataset that has pages. Use RANDOM.")
        self.prepare_data_structures()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the tables, which a copy rebuilds."""
        state = vars(self)
        return {name: state[name] for name in state if name not in _TABLES} | {"_listed": None}

    @property
    def page_to_samples(self) -> Any:
        return self.loader.memory_manager.page_to_samples

    def prepare_data_structures(self) -> None:
        """List the samples of each page. This is called again when `indices` is replaced."""
        reader, indices = self.loader.reader, np.asarray(self.indices)
        is_wanted = np.zeros(int(reader.num_samples), bool)
        is_wanted[indices] = True
        if np.count_nonzero(is_wanted) < len(indices):
            raise ValueError(
                "QUASI_RANDOM cannot repeat a sample. Use RANDOM, or distinct indices."
            )
        pages = {page: each[is_wanted[each]] for page, each in list_samples_by_page(reader)}
        self.page_sizes = np.zeros(max(pages) + 1, np.int64)
        self.page_sizes[list(pages)] = list(map(len, pages.values()))
        shape = len(self.page_sizes), self.page_sizes.max()
        self._unshuffled = np.zeros(shape, np.min_scalar_type(len(is_wanted)))
        for page, samples in pages.items():
            self._unshuffled[page, : len(samples)] = samples
            is_wanted[samples] = False
        if is_wanted.any() or self.page_sizes.sum() != len(indices):
            raise refuse_file(
                reader.file_name, "its allocation table does not give each sample a page"
            )
        self.page_to_samples_array = self._unshuffled.astype(np.int64)
        self._listed = self.indices
        self._last: tuple[Any, int, np.ndarray] | None = None

    def sample_order(self, epoch: int) -> np.ndarray:
        if self.indices is not self._listed:
            self.prepare_data_structures()
        # FFCV reseeds the calling thread's Numba generators.
        return run_on_new_thread(partial(self._replay, epoch, self.loader.batch_size))

    def _replay(self, epoch: int, batch_size: int) -> np.ndarray:
        first, settings = epoch - epoch % _MAX_REPLAY, (self.seed, batch_size)
        with _replay_lock:
            last = self._last
            if last is None or last[0] != settings or not first <= last[1] <= epoch:
                self.page_to_samples_array[:] = self._unshuffled
                # FFCV's loader asks for the first order twice.
                last = settings, first - 1, self._shuffle(first, batch_size)
            for number in range(last[1] + 1, epoch + 1):
                last = settings, number, self._shuffle(number, batch_size)
            self._last = last
        return last[2]

    def _shuffle(self, epoch: int, batch_size: int) -> np.ndarray:
        seed = int(self.seed) * 912300 + int(epoch)
        seed = seed if -(2**63) <= seed < 2**63 else hash_name(seed)  # FFCV's would overflow.
        order = np.zeros(len(self.indices), np.int64)
        tables = self.page_to_samples_array, self.page_sizes
        generate = getattr(generate_order_inner, "py_func", generate_order_inner)
        seed %= 2**32  # Numba keeps 32 bits.
        call_with_arrays(generate, seed, *tables, order, 2 * int(batch_size))
        return order


class DistributedRandom(TraversalOrder):
    """The shuffle that FFCV's ranks take their shards from, which is `DistributedSampler`'s."""

    def sample_order(self, epoch: int) -> np.ndarray:
        generator = torch.Generator().manual_seed((self.seed + epoch) % 2**64)
        return self.indices[torch.randperm(len(self.indices), generator=generator).numpy()]


# Each of these yields all of its `indices` once, in an order set by seed and epoch alone.
BUILTIN_ORDERS = (stock.Sequential, Random, QuasiRandom, DistributedRandom)
_SHUFFLING: tuple[type, ...] = (stock.Random, stock.QuasiRandom, DistributedRandom)
_SHUFFLING += (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class Sampled(TraversalOrder):
    """Adapts a torch `Sampler`, whose values are taken as positions in `indices`."""

    def __init__(self, loader: Any, sampler: Any) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
            raise ValueError(
                f"sampler must be iterable again at each epoch, which {sampler!r:.60} is not. "
                "Pass a torch Sampler, or a list."
            )
        super().__init__(loader)
        self.sampler = sampler
        self._epoch: int | None = 0  # What we passed to `set_epoch`. None once the user calls it.

    def record_trainer_epoch(self, epoch: int) -> None:
        """Record that a trainer, not the user, called the sampler's `set_epoch`."""
        self._epoch = None if self._epoch is None else epoch

    def sample_order(self, epoch: int) -> np.ndarray:
        if self._epoch is None or getattr(self.sampler, "epoch", self._epoch) != self._epoch:
            self._epoch = None
        elif hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
            self._epoch = epoch
        pool = "it yields positions in `indices`, which"
        return self.indices[read_indices(self.sampler, len(self.indices), "The sampler", pool)]


def is_shuffled(order: object) -> bool:
    """Whether `order` is known to be random. Any other may be meant to cover every sample."""
    source = order.sampler if isinstance(order, Sampled) else order
    return isinstance(source, _SHUFFLING) or getattr(source, "shuffle", None) is True


class UnshardedLoader:
    """A non-distributed proxy of the loader, so that orders list all samples for us to shard."""

    distributed = False

    def __init__(self, loader: Any = None) -> None:
        # A weak reference, so that dropping a loader stops its workers at once.
        is_weak = loader is None or isinstance(loader, weakref.ProxyTypes)
        self._loader: Any = loader if is_weak else weakref.proxy(loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return UnshardedLoader, ()  # A copy of the loader binds its order again.


def make_order(loader: Any, order: Any, sampler: Any) -> Any:
    """Return the `TraversalOrder` for the loader's arguments."""
    if sampler is not None:
        if order is not OrderOption.SEQUENTIAL:
            raise ValueError("sampler and order both set the order. Leave one of them out.")
        return Sampled(UnshardedLoader(loader), sampler)
    if isinstance(order, OrderOption):
        shuffled = DistributedRandom if loader.distributed else Random
        own = {OrderOption.RANDOM: shuffled, OrderOption.QUASI_RANDOM: QuasiRandom}
        order = own.get(order, stock.Sequential)
    if not isinstance(order, type) and hasattr(order, "sample_order"):
        return order
    if not (isinstance(order, type) and issubclass(order, TraversalOrder)):
        raise ValueError(
            "order must be one of ffcv.loader.OrderOption or a subclass of TraversalOrder, "
            f"not {order!r}. A torch Sampler goes in sampler=."
        )
    return order(UnshardedLoader(loader))
