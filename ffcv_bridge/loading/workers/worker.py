"""A worker's main loop: loads chains of calls, and applies them to samples in shared memory."""

import mmap
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calling.calls import CallFailed, Chain, Keys, merge_generators
from ffcv_bridge.loading.workers.array_refs import Pickling, Slot, mark_pickled, put, take
from ffcv_bridge.loading.workers.arrays import Region, map_regions
from ffcv_bridge.loading.workers.pickling import PackedException, pack_reply, unpack
from ffcv_bridge.loading.workers.remote import Query, Remote
from ffcv_bridge.utils.errors import Damaged, SampleError, explain_os_error
from ffcv_bridge.utils.memory_files import OpenFile
from ffcv_bridge.utils.trees import copy_sample

QUERY = b"?"  # The prefix that tells a query from a reply. No pickle starts with it.
_query_lock = threading.Lock()


@dataclass(frozen=True)
class WorkItem:
    """Samples to process. Array j of result i is written to `slots[i][j]`, if it fits."""

    samples: Any  # A batch or a list, of `ArrayRef`s or of the samples themselves.
    keys: Sequence[Keys]
    slots: Sequence[Sequence[Slot]]
    interleave: bool
    pickling: Pickling = False  # For the results.


@dataclass(frozen=True)
class ProcessState:
    """The state of the loader's process that a transform may depend on."""

    path: list[str]
    folder: str
    environment: dict[str, str]
    default_dtype: torch.dtype


@dataclass(frozen=True)
class Load:
    """A pickled chain. The file descriptors of its regions are sent after the request."""

    data: bytes
    process_state: ProcessState
    regions: list[Region]
    file_count: int


@dataclass(frozen=True)
class Request:
    token: int  # Identifies the chain.
    load: Load | None  # The chain, if this worker has not got it yet.
    forget: set[int]  # The tokens of chains that the worker can drop.
    item: WorkItem


@dataclass(frozen=True)
class Failure:
    """The call at `position` failed on the sample after the last result."""

    position: int
    error: Any


Reply = tuple[list[object], Failure | None]


def process_item(chain: Chain, item: WorkItem, memory: np.ndarray) -> Reply:
    """Apply `chain` to each sample until one fails. Results are `ArrayRef`s into `memory`."""
    reply = _apply_to_each(chain, item, memory)
    while any(item.keys) and chain.generators.adopt_new():  # Redo with those seeded too.
        reply = _apply_to_each(chain, item, memory)
    return reply


def _apply_to_each(chain: Chain, item: WorkItem, memory: np.ndarray) -> Reply:
    """Kernels run last: Python is several times as fast while none evicts it from the caches."""
    results: list[object] = []
    writes: list[list[Callable[[], None]]] = []
    failure = None
    for sample, keys, slots in zip(take(item.samples, memory), item.keys, item.slots, strict=True):
        try:
            result = chain.apply(copy_sample(sample), keys)  # A transform may keep its input.
            writes.append([])
            results.append(
                put(mark_pickled(result, item.pickling), memory, slots, item.interleave, writes[-1])
            )
        except CallFailed as failed:
            failure = Failure(failed.position, failed.__cause__)
            break
        except (Damaged, SampleError) as error:
            failure = Failure(len(chain) - 1, error)
            break
    for row, pending in enumerate(writes):
        try:
            for write in pending:
                write()
        except (Damaged, SampleError) as error:
            return results[:row], Failure(len(chain) - 1, error)
    return results, failure


def serve(connection: Connection, descriptor: int) -> None:
    """Answer requests until the connection closes."""
    chains: dict[int, Chain] = {}
    memory = np.empty(0, np.uint8)
    while True:
        try:
            message = connection.recv_bytes()
        except (EOFError, OSError):
            return
        try:
            request: Request = pickle.loads(message)
            for token in request.forget:
                chains.pop(token, None)
            if request.load is not None:
                chains[request.token] = _load(request.load, connection)
            if (size := os.fstat(descriptor).st_size) > len(memory):
                memory = _map(descriptor, size)
            results, failure = process_item(chains[request.token], request.item, memory)
            reply = _pack(results, failure)
        except BaseException as error:
            reply = pack_reply(([], Failure(-1, PackedException(error))))
        sys.stdout.flush()
        connection.send_bytes(reply)


def _pack(results: list[object], failure: Failure | None) -> bytes:
    packed = failure and Failure(failure.position, PackedException(failure.error))
    try:
        return pack_reply((results, packed))
    except Exception:
        for row, result in enumerate(results):
            try:
                pack_reply(result)
            except Exception as error:
                return _pack(results[:row], Failure(-1, error))
        raise


def _map(descriptor: int, size: int) -> np.ndarray:
    try:
        return np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    except OSError as error:
        raise explain_os_error(error, "map the batches in a worker") from error


def _ask(connection: Connection, query: Query) -> Any:
    """Send a query to the main process, which answers while it waits for this worker's reply."""
    with _query_lock:
        connection.send_bytes(QUERY + pack_reply(query))
        value = pickle.loads(connection.recv_bytes())
    if isinstance(value, PackedException):
        raise value.unpack()
    return value


def _load(load: Load, connection: Connection) -> Chain:
    try:
        files = [OpenFile(recv_handle(connection)) for _ in range(load.file_count)]
    except Exception:  # The unread descriptors would be mistaken for the next request.
        os._exit(1)
    memories = map_regions([region._replace(file=files[region.file]) for region in load.regions])
    process_state = load.process_state
    sys.path[:] = process_state.path
    os.chdir(process_state.folder)
    os.environ.update(process_state.environment)
    torch.set_default_dtype(process_state.default_dtype)
    make_chain, calls = unpack(load.data, memories, partial(Remote, partial(_ask, connection)))
    torch.set_num_threads(1)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(1)
    return make_chain(merge_generators(calls))
