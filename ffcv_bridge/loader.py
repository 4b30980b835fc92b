"""`Loader`: the replacement for `ffcv.Loader` that plans the pipelines and starts each epoch."""

import copy
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np
import torch

from ffcv_bridge.beton.reading.checks import Reader
from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.dataset_view import DatasetView, SubsetView
from ffcv_bridge.ffcv_compat import HAS_FFCV, LoaderBase
from ffcv_bridge.lazy.datasets import is_dataset
from ffcv_bridge.loading.iteration import LoaderIterator, TrainerHook
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.explain import explain
from ffcv_bridge.loading.plan.parse.pipelines import parse
from ffcv_bridge.loading.plan.parse.specs import list_specs
from ffcv_bridge.loading.plan.passes import make_context, make_schedule
from ffcv_bridge.loading.plan.reuse import PlanCache
from ffcv_bridge.loading.runtime.epoch import Epoch
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.runtime.schedule import Schedule
from ffcv_bridge.loading.runtime.substitutes import Substitutes
from ffcv_bridge.loading.sampling.epoch_sampler import EpochSampler, read_sampler_seed
from ffcv_bridge.loading.sampling.orders import (
    Sampled,
    UnshardedLoader,
    is_builtin,
    is_shuffled,
    make_order,
)
from ffcv_bridge.loading.sampling.ranks import count_own_cores, find_rank
from ffcv_bridge.loading.sampling.resuming import (
    Cursor,
    Progress,
    digest_indices,
    read_state,
    write_state,
)
from ffcv_bridge.loading.steps import Member
from ffcv_bridge.utils.arguments import check_integer, check_on_error, read_indices
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.cores import count_cores
from ffcv_bridge.utils.errors import DataError, PipelineError
from ffcv_bridge.utils.explanation import Plan

if HAS_FFCV:
    from ffcv_bridge.ffcv_compat.reading import find_manager

_DEFAULT_OS_CACHE = not int(os.environ.get("FFCV_DEFAULT_CACHE_PROCESS", "0"))  # As in FFCV.
_NOTHING: Mapping[str, Any] = MappingProxyType({})
# Attributes that a copy of a loader recreates.
_NOT_COPIED = {"_context", "_epoch_sampler", "_epochs", "_newest", "_probed", "_resources"}
_NOT_COPIED |= {"_storage", "batch_sampler", "code", "graph", "memory_manager", "reader"}
_NOT_COPIED |= {"_plans", "_subset", "_whole_dataset"}


class Loader(LoaderBase):
    """A loader whose pipelines take any transform, anywhere: an `ffcv.Loader`, if that exists.

    The arguments, attributes and order of outputs are FFCV's. These are new or differ:

    Args:
        order: Also by name: `"sequential"`, `"random"` or `"quasi_random"`.
        shuffle: True is `order="random"`.
        device: Arrays and tensors end as tensors on it. Other values, such as text, are unchanged.
        distributed: By default False, but Lightning and Accelerate need a choice on several ranks.
        drop_last: By default, a short last batch is dropped only if the order is shuffled.
        compile: False runs every foreign transform in its own library.
        on_error: How to handle a damaged sample: `"raise"` a `DataError`, or `"skip"`, which warns
            once and leaves the sample out of every field of its batch.
        sampler: A torch `Sampler`, instead of `order`. It yields positions in `indices`.

    Raises:
        PipelineError: A pipeline cannot work.
        DataError: The file is damaged.
    """

    _newest: weakref.ref[LoaderIterator] | None = None
    _resources: Resources | None = None
    _context: Context | None = None
    _probed: tuple[np.ndarray | None, int] = None, 0  # The context's indices and batch size.
    _subset: tuple[np.ndarray, object] | None = None  # `indices`, and the `dataset` for them.

    def __init__(
        self,
        fname: str | os.PathLike[str],
        batch_size: int,
        num_workers: int = -1,
        os_cache: bool = _DEFAULT_OS_CACHE,
        order: object = "sequential",
        distributed: bool | None = None,
        seed: int | None = None,
        indices: Sequence[int] | np.ndarray | None = None,
        pipelines: Mapping[str, object] = _NOTHING,
        custom_fields: Mapping[str, type] = _NOTHING,
        drop_last: bool | None = None,
        batches_ahead: int = 3,
        recompile: bool = False,
        *,
        shuffle: bool = False,
        device: torch.device | str | int | None = None,
        compile: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
        sampler: Iterable[int] | None = None,
    ) -> None:
        # FFCV's constructor is not called. It would build the graph that we replace, compile for
        # seconds, and set torch's thread count for the whole process.
        check_on_error(on_error)
        # All ranks must shuffle identically. Otherwise `np.random.seed` decides, as in FFCV.
        if seed is None:
            seed = 0 if distributed else read_sampler_seed(sampler)
        if seed is None:
            seed = int(np.random.randint(np.iinfo(np.int32).max))
        if is_dataset(fname):
            raise PipelineError(
                f"A Loader reads a .beton file, not a {type(fname).__name__}.",
                remedy="Keep torch's loader, as in DataLoader(ffcv_bridge.compile(dataset), ...). "
                "Or convert the Dataset with ffcv_bridge.write(dataset, path).",
            )
        self.fname = os.fspath(fname)
        self.batch_size = check_integer("batch_size", batch_size, minimum=1)
        self.batches_ahead = check_integer("batches_ahead", batches_ahead, minimum=0)
        self.seed = check_integer("seed", seed)
        self.num_workers = max(check_integer("num_workers", num_workers), 0) or count_own_cores()
        self._drop_last = drop_last
        self._distributed = distributed
        self.recompile = recompile
        self.next_epoch = 0
        self.pipelines: dict[str, Any] = {}  # Empty in FFCV too.

        self._storage = Storage(self.fname, custom_fields, os_cache).open_index()
        self._path = self._storage.path
        self._fingerprint = self._storage.file.fingerprint
        self.field_name_to_f_ix = {name: number for number, name in enumerate(self._storage.fields)}
        self.pipeline_specs = list_specs(pipelines, self._storage.fields, device)

        count = int(self.reader.num_samples)
        is_whole = indices is None
        self.indices = np.arange(count, dtype="u8") if is_whole else read_indices(indices, count)
        self.traversal_order: Any = None  # A custom order's constructor may read `drop_last`.
        self.sampler = sampler
        self._set_order(order, sampler, shuffle)
        self._arguments: dict[str, Any] = {
            "num_workers": num_workers,
            "os_cache": os_cache,
            "device": device,
            "pipelines": dict(pipelines),
            "custom_fields": dict(custom_fields),
            "compile": compile,
            "on_error": on_error,
        }
        self._default_workers = None if num_workers > 0 else self.num_workers
        self._counted_rank = find_rank()  # As it was when the default was counted.
        self._cursor = Cursor()
        self._skipped: set[int] = set()
        self._start_idle()
        self.first_traversal_order = self._epoch_sampler.draw_first()
        try:
            self.generate_code()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> LoaderIterator:
        self._newest = weakref.ref(iterator := LoaderIterator(self))
        return iterator

    def __len__(self) -> int:
        batches, rest = divmod(len(self._epoch_sampler), self.batch_size)
        return batches + (rest > 0 and not self.drop_last)

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments and the state. A copy opens the file and plans on first use."""
        self._epoch_sampler.follow_changes()
        state = {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}
        state["_cursor"] = copy.deepcopy(self._cursor)  # Even a shallow copy advances separately.
        if self._owns_order():
            state["traversal_order"] = copy.copy(self.traversal_order)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_idle()
        if self._owns_order():
            self.traversal_order.loader = UnshardedLoader(self)

    # A copy of a loader recreates these attributes on first use.

    @cached_property
    def reader(self) -> Reader:
        return self.memory_manager.reader if HAS_FFCV else self._storage.reader

    @cached_property
    def memory_manager(self) -> Any:
        if not HAS_FFCV:
            raise AttributeError("memory_manager needs FFCV. Install ffcv-bridge[ffcv].")
        return find_manager(self._storage)

    @cached_property
    def _whole_dataset(self) -> DatasetView:
        return DatasetView(self._storage)

    @cached_property
    def graph(self) -> Plan:
        return self._plan(recompile=False)[1]

    @cached_property
    def code(self) -> Schedule:
        return self._plan(recompile=False)[0]

    @cached_property
    def batch_sampler(self) -> TrainerHook:
        return TrainerHook(self)

    @property
    def distributed(self) -> bool:
        return bool(self._distributed)

    @distributed.setter
    def distributed(self, value: bool | None) -> None:
        self._distributed = value

    @property
    def drop_last(self) -> bool:
        """Whether a short last batch is dropped. Unless it was chosen, it follows the order."""
        return is_shuffled(self.traversal_order) if self._drop_last is None else self._drop_last

    @drop_last.setter
    def drop_last(self, value: bool | None) -> None:
        self._drop_last = value

    @property
    def dataset(self) -> Any:
        """The samples as a read-only `Dataset`, or a `Subset` if `indices` choose some."""
        if "dataset" in vars(self):
            return vars(self)["dataset"]
        if self._subset is None or self._subset[0] is not self.indices:
            whole = self._whole_dataset
            indices = np.asarray(self.indices)  # A list may just have been assigned.
            is_whole = np.array_equal(indices, np.arange(len(whole)))
            chosen = whole if is_whole else SubsetView(whole, indices.tolist())
            self._subset = self.indices, chosen
        return self._subset[1]

    @dataset.setter
    def dataset(self, value: object) -> None:
        """Programs give FFCV's loader this attribute, for code that expects a `DataLoader`."""
        self.__dict__["dataset"] = value

    def next_traversal_order(self) -> np.ndarray:
        return self._epoch_sampler.draw(self.next_epoch)[0]

    def generate_code(self) -> None:
        """Plan again, and have custom operations generate their code again."""
        self._plan(recompile=True)

    def explain(self) -> Plan:
        """Return the plan of the newest epoch: where each step runs, on what, and why."""
        return self.graph

    def filter(self, field_name: str, condition: Callable[[Any], bool]) -> Self:
        """Return a loader like this one, of the samples whose `field_name` meets `condition`."""
        if field_name not in self._storage.fields:
            raise PipelineError(
                f"Field {field_name!r} is not in the dataset.",
                remedy=f"Use one of {list(self._storage.fields)}.",
            )
        self._epoch_sampler.follow_changes()
        if self.sampler is not None or self._order_argument is self.traversal_order:
            raise ValueError(
                "A sampler, or an order that is an instance, would know nothing of filter(). "
                "Filter a loader without one, and make it for that loader's `indices`."
            )
        items = self._arguments["pipelines"].get(field_name) or []
        if isinstance(items, list | tuple | Member):  # The other members of a Joint are not loaded.
            listed = [items] if isinstance(items, Member) else items
            items = list(takewhile(lambda item: not isinstance(item, Member), listed))
        pipelines = dict.fromkeys(self._storage.fields) | {field_name: items}
        plain = {"order": "sequential", "distributed": False, "drop_last": False}
        chosen: list[int] = []
        with self._make_variant(pipelines=pipelines, **plain) as scanner:
            epoch = iter(scanner)
            for (batch,) in epoch:
                pairs = zip(epoch.indices.tolist(), batch, strict=True)
                chosen += [index for index, sample in pairs if condition(sample)]
        return self._make_variant(indices=chosen)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration run `epoch`. A state loaded for that epoch still applies."""
        self.next_epoch = check_integer("epoch", epoch, minimum=0)
        self._cursor.move_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return plain data that says how far the newest iterator has been consumed."""
        identity = self._identify()
        progress = self._cursor.progress
        if progress and progress.shards and self._epoch_sampler.has_changed:
            left = progress.shards.rows.shape[1] - progress.position
            if left < (self.batch_size if self.drop_last else 1):
                progress = None  # No batch is left, so the change is for the next epoch.
        return write_state(identity, self.seed, progress or Progress(self.next_epoch))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iteration resume from `state_dict`, with its seed. `{}` has no effect."""
        if isinstance(state_dict, Mapping) and not state_dict:
            return
        seed, progress = read_state(state_dict, self._identify())
        earlier = self.seed
        self.seed = seed
        try:
            # A custom order may not be set up for the epoch yet, so `iter()` checks it instead.
            if progress.position and is_builtin(self.traversal_order):
                progress.check_order(self._epoch_sampler.draw(progress.epoch)[2])
        except BaseException:
            self.seed = earlier
            raise
        self.traversal_order.seed = seed
        self.next_epoch = progress.epoch
        self._cursor.load(progress)

    def close(self) -> None:
        """End all iterators, threads and workers. Iterating again starts them again."""
        for epoch in list(self._epochs):
            epoch.close()
        if (resources := self._resources) is not None:
            self._resources = None  # First, as Ctrl-C may interrupt the closing.
            resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _storage(self) -> Storage:
        """Reopen the file in a copy of a loader. The constructor sets this in the original."""
        storage = Storage(self._path, self._arguments["custom_fields"], self._arguments["os_cache"])
        if storage.file.fingerprint != self._fingerprint:
            raise storage.file.make_changed_error()
        return storage.open_index()

    def _start_idle(self) -> None:
        self._epoch_sampler = EpochSampler(self)
        self._epochs = weakref.WeakSet[Epoch]()
        self._plans = PlanCache()

    def _set_order(self, order: object, sampler: object = None, shuffle: bool = False) -> None:
        made = self.traversal_order = make_order(self, order, sampler, shuffle)
        self.sampler = made.sampler if isinstance(made, Sampled) else None
        self._order_argument = "random" if shuffle else order  # `filter` passes it on.

    def _owns_order(self) -> bool:
        return isinstance(getattr(self.traversal_order, "loader", None), UnshardedLoader)

    def _start_epoch(self) -> Epoch:
        schedule, _ = self._plan(recompile=self.recompile)
        progress = self._cursor.find_start(self.next_epoch)
        order, keys, shards = self._epoch_sampler.draw(self.next_epoch, progress.position)
        self._epoch_sampler.check_shards(self.next_epoch, shards)
        self._cursor.set_shards(progress, shards)
        dropped = (len(order) - progress.position) % self.batch_size if self.drop_last else 0
        rest = slice(progress.position, len(order) - dropped)
        skips = self._arguments["on_error"] == "skip"
        assert self._resources is not None
        start_epoch = partial(
            Epoch,
            batch_size=self.batch_size,
            schedule=schedule,
            storage=self._storage,
            resources=self._resources,
            batches_ahead=self.batches_ahead,
            on_damage=self._warn_of_skip if skips else None,
        )
        if skips and self._epoch_sampler.find_rank()[1] > 1:
            substitutes = Substitutes(order, self._skipped, start_epoch)
            samples = substitutes.replace(order[rest], keys[rest])
            epoch = start_epoch(*samples, progress, substitutes.reload)
        else:
            epoch = start_epoch(order[rest], keys[rest], progress)
        self._epochs.add(epoch)
        self._cursor.begin(progress)
        self.next_epoch += 1
        self._epoch_sampler.has_changed = False
        return epoch

    def _plan(self, recompile: bool) -> tuple[Schedule, Plan]:
        self._epoch_sampler.follow_changes()
        if self._resources is not None and self._resources.process != os.getpid():
            self._resources = None  # They stayed in the parent process.
        if self.num_workers == self._default_workers:
            self._recount_workers()
        if self._resources is None:
            self._context = None
            cores = min(self.num_workers, count_cores())
            self._resources = Resources(cores, self.batches_ahead, owner=id(self))
            weakref.finalize(self, self._resources.finalizer).atexit = False
        indices, batch_size = self._probed
        if self._context is None or indices is not self.indices or batch_size != self.batch_size:
            self._context = self._choose_probes(self._resources)
            self._probed = self.indices, self.batch_size
        graph = self._plans.plan(self.pipeline_specs, self._context, recompile)
        self.code = make_schedule(graph)
        self.graph = explain(graph)
        return self.code, self.graph

    def _recount_workers(self) -> None:
        """Follow this rank's share of the cores, as a trainer may start the other ranks later."""
        is_new_job = (rank := find_rank()) != self._counted_rank and not self._epochs
        if self._resources is None or is_new_job:
            self._counted_rank = rank
            if (share := count_own_cores()) != self.num_workers:
                self.close()
                self.num_workers = self._default_workers = share

    def _choose_probes(self, resources: Resources) -> Context:
        """Return the context, with probe samples for the current indices and batch size."""
        skips = self._arguments["on_error"] == "skip"
        if not skips:  # Report damaged metadata now, not hours into the epoch.
            for field in parse(self.pipeline_specs, self._storage.fields).fields:
                for _, error in field.find_damage(self.indices):
                    raise error
        eligible = self.indices if len(self.indices) else np.arange(self.reader.num_samples)
        context = make_context(
            self.pipeline_specs,
            self._storage,
            resources,
            self.batch_size,
            eligible.astype(self.first_traversal_order.dtype, copy=False),
            self._arguments["compile"],
            skips,
        )
        return replace(self._context or context, prober=context.prober)

    def _make_variant(self, **changes: object) -> Self:
        names = "batch_size", "seed", "indices", "batches_ahead", "recompile"
        arguments = {name: getattr(self, name) for name in names}
        arguments |= {"distributed": self._distributed, "drop_last": self._drop_last}
        arguments |= {"order": self._order_argument, **self._arguments, **changes}
        variant = type(self).__new__(type(self))
        Loader.__init__(variant, self._path, **arguments)
        return variant

    def _identify(self) -> dict[str, object]:
        self._epoch_sampler.follow_changes()
        return {
            "dataset": self._fingerprint,
            "indices": digest_indices(self.indices),
            "order": type(self.traversal_order if self.sampler is None else self.sampler).__name__,
            "world_size": self._epoch_sampler.find_rank()[1],
        }

    def _warn_of_skip(self, index: int, error: DataError) -> None:
        if index not in self._skipped:
            self._skipped.add(index)
            warnings.warn(f"{error.problem} It is left out.", stacklevel=5)
