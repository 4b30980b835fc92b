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

    samples: object  # A batch or a list, of `ArrayRef`s or of the samples themselves.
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

    def restore(self) -> None:
        sys.path[:] = self.path
        os.chdir(self.folder)
        for name in os.environ.keys() - self.environment:
            del os.environ[name]
        os.environ.update(self.environment)
        torch.set_default_dtype(self.default_dtype)


@dataclass(frozen=True)
class Load:
    """A request to unpickle a chain. The descriptors of its regions' files are sent after it."""

    token: int  # Identifies the chain.
    data: bytes
    process_state: ProcessState
    descriptors: list[int]  # Their numbers in the loader's process.
    regions: list[tuple[Any, ...]]  # Each is a `Region`, with one of those numbers as its file.


@dataclass(frozen=True)
class Apply:
    """A request to run a chain that has been loaded."""

    token: int
    item: WorkItem


@dataclass(frozen=True)
class Failure:
    """The call at `position` failed on the sample after the last result."""

    error: BaseException
    position: int = -1  # A failure outside the calls is blamed on the last.

    def __reduce__(self) -> tuple[object, ...]:
        return Failure, (PackedException(self.error), self.position)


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
            result = mark_pickled(result, item.pickling)
            results.append(put(result, memory, slots, item.interleave, writes[-1]))
        except CallFailed as failed:
            failure = Failure(failed.__cause__ or failed, failed.position)
            break
        except (Damaged, SampleError) as error:
            failure = Failure(error)
            break
    for row, pending in enumerate(writes):
        try:
            for write in pending:
                write()
        except (Damaged, SampleError) as error:
            return results[:row], Failure(error)
    return results, failure


def serve(connection: Connection, descriptor: int) -> None:
    """Answer each request with a `Reply`, until the connection closes."""
    chains: dict[int, Chain] = {}
    memory = np.empty(0, np.uint8)
    while True:
        try:
            message = connection.recv_bytes()
        except (EOFError, OSError):
            return
        try:
            forget, request = pickle.loads(message)
            for token in forget:
                del chains[token]
            if isinstance(request, Load):
                chains[request.token] = _load(request, connection)
                reply = _pack([], None)
            else:
                if (size := os.fstat(descriptor).st_size) > len(memory):
                    memory = _map(descriptor, size)
                reply = _pack(*process_item(chains[request.token], request.item, memory))
        except BaseException as error:
            reply = _pack([], Failure(error))
        sys.stdout.flush()
        connection.send_bytes(reply)


def _pack(results: list[object], failure: Failure | None) -> bytes:
    """Pickle a reply. It fails at the first result that cannot be pickled."""
    try:
        return pack_reply((results, failure))
    except Exception:
        for row, result in enumerate(results):
            try:
                pack_reply(result)
            except Exception as error:
                return _pack(results[:row], Failure(error))
        raise


def _map(descriptor: int, size: int) -> np.ndarray:
    try:
        return np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    except OSError as error:
        raise explain_os_error(error, "map the batches in a worker") from error


def _ask(connection: Connection, query: Query) -> object:
    """Send a query to the main process, which answers while it waits for this worker's reply."""
    with _query_lock:
        connection.send_bytes(QUERY + pack_reply(query))
        value = pickle.loads(connection.recv_bytes())
    if isinstance(value, Failure):
        raise value.error
    return value


def _load(load: Load, connection: Connection) -> Chain:
    try:
        files = {number: OpenFile(recv_handle(connection)) for number in load.descriptors}
    except Exception:  # The unread descriptors would be mistaken for the next request.
        os._exit(1)
    memories = map_regions([Region(files[number], *rest) for number, *rest in load.regions])
    load.process_state.restore()
    make_chain, calls = unpack(load.data, memories, partial(Remote, partial(_ask, connection)))
    torch.set_num_threads(1)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(1)
    return make_chain(merge_generators(calls))
