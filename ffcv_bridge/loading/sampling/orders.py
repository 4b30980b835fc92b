"""Traversal orders: resumable ones that equal FFCV's, and an adapter for torch samplers."""

import random
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ffcv_bridge.beton.reading.checks import Reader, refuse_file
from ffcv_bridge.compiler.kernels.vm.jit import call_with_arrays
from ffcv_bridge.utils.arguments import read_indices
from ffcv_bridge.utils.ffcv_classes import extends_ffcv, name_ffcv_class
from ffcv_bridge.utils.hashing import hash_name
from ffcv_bridge.utils.locks import make_global_lock
from ffcv_bridge.utils.threads import run_on_new_thread

if TYPE_CHECKING:
    from ffcv_bridge.loader import Loader

_MAX_REPLAY = 100  # In epochs. See `QuasiRandom`.
_TABLES = ("_last", "_unshuffled", "page_sizes", "page_to_samples_array")
_replay_lock = make_global_lock()  # After Ctrl-C, an earlier replay may still be running.


class TraversalOrder:
    """Lists an epoch's samples. Custom orders extend FFCV's class, which has these attributes."""

    def __init__(self, loader: "UnshardedLoader") -> None:
        self.loader = loader
        self.indices: np.ndarray = loader.indices
        self.seed: int = loader.seed
        self.distributed = False
        self.sampler: Any = None


class Sequential(TraversalOrder):
    def sample_order(self, epoch: int) -> np.ndarray:
        return self.indices


class Random(TraversalOrder):
    """FFCV's random order, extended to negative seeds, for which FFCV's fails."""

    def sample_order(self, epoch: int) -> np.ndarray:
        seed = self.seed + epoch
        return np.random.default_rng(seed % 2**64 if seed < 0 else seed).permutation(self.indices)


class QuasiRandom(TraversalOrder):
    """FFCV's quasi-random order, made a function of seed, epoch and batch size for resuming.

    FFCV reshuffles one table in place, so an epoch's order depends on all earlier epochs. We replay
    those shuffles, and restart from the unshuffled table periodically to keep the replay short.
    """

    def __init__(self, loader: "UnshardedLoader") -> None:
        super().__init__(loader)
        if not len(loader.reader.alloc_table):
            raise ValueError("QUASI_RANDOM needs a dataset that has pages. Use RANDOM.")
        self.prepare_data_structures()

    def __getstate__(self) -> dict[str, object]:
        """Leave out the tables, which a copy rebuilds."""
        state = vars(self)
        return {name: state[name] for name in state if name not in _TABLES} | {"_listed": None}

    def prepare_data_structures(self) -> None:
        """List the samples of each page. This is called again when `indices` is replaced."""
        reader = self.loader.reader
        indices = np.asarray(self.indices)
        is_wanted = np.zeros(int(reader.num_samples), bool)
        is_wanted[indices] = True
        if np.count_nonzero(is_wanted) < len(indices):
            raise ValueError(
                "QUASI_RANDOM cannot repeat a sample. Use RANDOM, or distinct indices."
            )
        pages = {
            page: samples[is_wanted[samples]] for page, samples in _list_samples_by_page(reader)
        }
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
        self._last: tuple[object, int, np.ndarray] | None = None

    def sample_order(self, epoch: int) -> np.ndarray:
        if self.indices is not self._listed:
            self.prepare_data_structures()
        # This reseeds the calling thread's Numba generators.
        return run_on_new_thread(lambda _: self._replay(epoch, self.loader.batch_size))

    def _replay(self, epoch: int, batch_size: int) -> np.ndarray:
        first = epoch - epoch % _MAX_REPLAY
        settings = self.seed, batch_size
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
        seed %= 2**32  # Numba keeps 32 bits.
        call_with_arrays(_draw_from_pages, seed, *tables, order, 2 * int(batch_size))
        return order


def _list_samples_by_page(reader: Reader) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each page's number and its samples, which are ordered as in FFCV's sets."""
    pages = reader.alloc_table["ptr"] // np.uint64(reader.page_size)
    rows = np.argsort(pages, kind="stable")
    for part in np.split(rows, np.flatnonzero(np.diff(pages[rows])) + 1) if len(rows) else ():
        samples = set(reader.alloc_table["sample_id"][part].tolist())
        yield int(pages[part[0]]), np.fromiter(samples, np.int64, len(samples))


def _draw_from_pages(
    seed: int, table: np.ndarray, counts: np.ndarray, order: np.ndarray, window: int
) -> None:
    """Shuffle each page's row of `table`, then fill `order` from `window` open pages at a time.

    Saved states depend on the sequence of these calls to Numba's two generators, which is FFCV's.
    """
    random.seed(seed)
    np.random.seed(seed)
    for page, count in enumerate(counts):
        random.shuffle(table[page, :count])  # type: ignore[arg-type]
    waiting = [page for page in np.random.permutation(len(counts))[::-1] if counts[page]]
    opened = waiting[:0]
    taken = np.zeros(len(counts), np.int64)
    for position in range(len(order)):
        while waiting and len(opened) < window:
            opened.append(waiting.pop())
        slot = np.random.randint(0, len(opened))
        page = opened[slot]
        order[position] = table[page, taken[page]]
        taken[page] += 1
        if taken[page] == counts[page]:
            opened.pop(slot)


class DistributedRandom(TraversalOrder):
    """The shuffle that FFCV's ranks take their shards from, which is `DistributedSampler`'s."""

    def sample_order(self, epoch: int) -> np.ndarray:
        generator = torch.Generator().manual_seed((self.seed + epoch) % 2**64)
        return self.indices[torch.randperm(len(self.indices), generator=generator).numpy()]


_BY_NAME = {"sequential": Sequential, "random": Random, "quasi_random": QuasiRandom}
_SHUFFLING: tuple[type, ...] = (Random, QuasiRandom, DistributedRandom)
_SHUFFLING += (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def is_builtin(order: object) -> bool:
    """Whether it yields all of its `indices` once, in an order set by seed and epoch alone."""
    is_ours = type(order) in (Sequential, Random, QuasiRandom, DistributedRandom)
    return is_ours or name_ffcv_class(type(order)) == "Sequential"


class Sampled(TraversalOrder):
    """Adapts a torch `Sampler`, whose values are taken as positions in `indices`."""

    def __init__(self, loader: "UnshardedLoader", sampler: object) -> None:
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
    is_known = isinstance(source, _SHUFFLING) or extends_ffcv(type(source), "Random", "QuasiRandom")
    return is_known or getattr(source, "shuffle", None) is True


class UnshardedLoader:
    """A non-distributed proxy of the loader, so that orders list all samples for us to shard."""

    distributed = False

    def __init__(self, loader: object = None) -> None:
        # A weak reference, so that dropping a loader stops its workers at once.
        is_weak = loader is None or isinstance(loader, weakref.ProxyTypes)
        self._loader: Any = loader if is_weak else weakref.proxy(loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __reduce__(self) -> tuple[object, ...]:
        return UnshardedLoader, ()  # A copy of the loader binds its order again.


def make_order(loader: "Loader", order: Any, sampler: object, shuffle: bool) -> object:
    """Return the traversal order for the loader's arguments."""
    if isinstance(order, Sampled) and order.sampler is sampler:
        return order
    if name_ffcv_class(type(order)) == "OrderOption":
        order = order.name
    name = order.lower() if isinstance(order, str) else None
    given = {"sampler": sampler is not None, "shuffle": shuffle, "order": name != "sequential"}
    if len(chosen := [argument for argument in given if given[argument]]) > 1:
        raise ValueError(f"{chosen[0]} and {chosen[1]} both set the order. Leave one of them out.")
    if sampler is not None:
        return Sampled(UnshardedLoader(loader), sampler)
    if shuffle or name == "random":
        order = DistributedRandom if loader.distributed else Random
    elif name in _BY_NAME:
        order = _BY_NAME[name]
    if not hasattr(order, "sample_order"):
        raise ValueError(
            f"order must be one of {list(_BY_NAME)}, an ffcv.loader.OrderOption or a subclass of "
            f"TraversalOrder, not {order!r}. A torch Sampler goes in sampler=."
        )
    return order(UnshardedLoader(loader)) if isinstance(order, type) else order
