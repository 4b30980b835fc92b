"""Hooks on the inside of torch's `DataLoader`, which its subclasses and copies share."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ffcv_bridge.lazy.batches.blocks import forget_ended_workers
from ffcv_bridge.lazy.batches.fetch import Fetch
from ffcv_bridge.lazy.batches.parcels import make_parcel
from ffcv_bridge.lazy.checks import prepare_for_fork
from ffcv_bridge.lazy.hooks.opencv import call_with_our_decoders
from ffcv_bridge.lazy.hooks.patching import Library, hook
from ffcv_bridge.lazy.results import materialize_result
from ffcv_bridge.lazy.scope import run_in_scope, scope


def _fetch(library: Library, fetcher: Any, indices: object) -> object:
    """Let the samples of a compiled Dataset stay lazy, until their batch is complete."""
    if scope.fetch is not None:  # This loader is part of another one's Dataset.
        return library(fetcher, indices)
    if (fetch := vars(fetcher).get("_bridge_fetch")) is None:
        worker = get_worker_info()
        fetch = Fetch(is_in_worker=worker is not None and worker.dataset is fetcher.dataset)
        fetcher._bridge_fetch = fetch
    # With a compiled Dataset itself, and not a wrapper of one, `collate_fn` is compiled too.
    run = getattr(type(fetcher.dataset), "_run_compiled", None)
    try:
        scope.fetch = fetch
        batch = run(partial(library, fetcher, indices)) if run else library(fetcher, indices)
        if not fetch.is_compiled:
            return batch
        if fetch.is_in_worker:
            _freeze_heap(os.getpid())
        fetch.is_collated = True
        return make_parcel(batch) if fetch.is_in_worker else materialize_result(batch)
    finally:
        scope.fetch = None
        fetch.finish_batch()


@cache
def _freeze_heap(process: int) -> None:
    """Lazy values set off full collections, which would copy all the pages that it inherited."""
    gc.freeze()


def _new_shared(
    library: Library, storage: torch.TypedStorage, size: int, *, device: torch.device | None = None
) -> object:
    """`default_collate`, and the copies that programs have of it, stack into such a storage."""
    fetch = scope.fetch
    if not (fetch and fetch.is_compiled and torch.device(device or "cpu").type == "cpu"):
        return library(storage, size, device=device)
    tensor, _ = fetch.allocate((size * storage._element_size(),), torch.uint8)
    return storage._new_wrapped_storage(tensor.untyped_storage())


def _submit(
    library: Library, pool: ThreadPoolExecutor, function: Library, /, *args: object, **kw: object
) -> object:
    """Compile the tasks that a Dataset gives to a thread pool, as Hugging Face's streams do."""
    if not (scope.is_active and scope.fetch and scope.fetch.is_compiled):
        return library(pool, function, *args, **kw)
    task = partial(call_with_our_decoders, partial(function, *args, **kw))
    log = scope.log
    return library(pool, lambda: materialize_result(run_in_scope(task, True, log)))


def _start(library: Library, iterator: object, loader: DataLoader[object]) -> None:
    if loader.num_workers:
        prepare_for_fork()
    library(iterator, loader)


def _shut_down(library: Library, iterator: object) -> None:
    library(iterator)
    if forget_ended_workers is not None:  # Python clears globals when it exits.
        forget_ended_workers()


def _install(data: ModuleType) -> None:
    hook(data._utils.fetch._MapDatasetFetcher, "fetch", _fetch)
    hook(data._utils.fetch._IterableDatasetFetcher, "fetch", _fetch)
    hook(data.dataloader._BaseDataLoaderIter, "__init__", _start)
    hook(data.dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers", _shut_down)
    hook(ThreadPoolExecutor, "submit", _submit)
    hook(torch.TypedStorage, "_new_shared", _new_shared)


INSTALLERS = {"torch.utils.data": _install}
