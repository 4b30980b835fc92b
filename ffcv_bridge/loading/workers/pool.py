"""A loader's pool of worker processes, which run the transforms that are not compiled."""

import contextlib
import itertools
import os
import pickle
import queue
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.reduction import send_handle
from typing import TypeVar

import torch

from ffcv_bridge.adapters.calling.calls import Call, Chain
from ffcv_bridge.adapters.calling.contents import resizes_arrays, walk
from ffcv_bridge.loading.workers.arrays import ArrayStore
from ffcv_bridge.loading.workers.buffers import SharedBuffers
from ffcv_bridge.loading.workers.fork_server import ONE_THREAD, ForkServer, WorkerProcess
from ffcv_bridge.loading.workers.pickling import (
    PackedException,
    Pickled,
    list_libraries,
    list_modules,
    pack,
    pack_reply,
)
from ffcv_bridge.loading.workers.remote import answer, find_obstacle
from ffcv_bridge.loading.workers.worker import (
    QUERY,
    Failure,
    Load,
    ProcessState,
    Reply,
    Request,
    WorkItem,
)
from ffcv_bridge.utils.errors import TransformError, describe_exception
from ffcv_bridge.utils.stopping import Stop
from ffcv_bridge.utils.threads import Threads

Result = TypeVar("Result")

_GRACE_SECONDS = 1.0  # How long a worker may go on with an abandoned epoch, at least.
_tokens = itertools.count()


class Unsendable(Exception):
    """A chain of calls cannot run in a worker. The message says why."""


class WorkerDied(Exception):
    """A worker process exited unexpectedly. The message gives its exit code or signal."""


@dataclass(frozen=True, eq=False)
class PickledChain:
    """A chain of calls, pickled as it was at the start of an epoch."""

    pickled: Pickled
    process_state: ProcessState
    libraries: list[str]
    token: int = field(default_factory=_tokens.__next__)


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess
    tokens: set[int] = field(default_factory=set)

    def send(self, chain: PickledChain, forget: set[int], item: WorkItem) -> None:
        load = None
        files = {}
        if chain.token not in self.tokens:
            regions = chain.pickled.regions
            files = {
                file: n for n, file in enumerate(dict.fromkeys(region.file for region in regions))
            }
            regions = [region._replace(file=files[region.file]) for region in regions]
            load = Load(chain.pickled.data, chain.process_state, regions, len(files))
        request = Request(chain.token, load, forget, item)
        self.process.connection.send_bytes(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
        for file in files:
            send_handle(self.process.connection, file.descriptor, self.process.pid)

    def receive(self, chain: PickledChain, stopped: Stop) -> bytes:
        """Wait for the worker's reply, answering its queries in the meantime."""
        while (message := self._receive_message(stopped)).startswith(QUERY):
            try:
                value = pack_reply(answer(pickle.loads(message[1:]), chain.pickled.main_objects))
            except Exception as error:
                value = pack_reply(PackedException(error))
            self.process.connection.send_bytes(value)
        return message

    def _receive_message(self, stopped: Stop) -> bytes:
        """Wait for a message. Once `stopped` is done, give up soon: the worker may be stuck."""
        is_unwanted = False
        while not self.process.connection.poll(_GRACE_SECONDS):
            if is_unwanted:
                raise CancelledError
            is_unwanted = stopped.done()
            if self.process.has_died():  # A child of the dead worker can hold its connection open.
                raise EOFError
        return self.process.connection.recv_bytes()


class Workers:
    """Up to `count` processes, each started when there is work for it and replaced if it dies.

    The program's own threads never talk to a worker, as Ctrl-C could leave a message half read.
    """

    def __init__(self, count: int, buffers: SharedBuffers, arrays: ArrayStore) -> None:
        self.buffers = buffers
        self._arrays = arrays
        self._messenger = Threads(1)  # It acts for the program's threads.
        weakref.finalize(self, self._messenger.close).atexit = False  # If `close` is interrupted.
        self._idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
        for _ in range(count):
            self._idle.put(None)
        self._all: list[_Worker] = []
        self._chains: weakref.WeakValueDictionary[int, PickledChain] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self._is_closed = self._has_reported_death = False

    def send(
        self, calls: Sequence[Call], owner: int, make_chain: Callable[..., Chain] = Chain
    ) -> PickledChain:
        """Pickle `calls` and make sure that a worker can load them, or raise `Unsendable`.

        `owner` is the `id()` of the loader that the calls belong to.
        """
        self._delegate(lambda _: self._check_health())
        contents = list(walk(calls))
        if obstacle := find_obstacle(contents, owner):
            raise Unsendable(obstacle)
        modules = list_modules(contents)
        keeps_sizes = not resizes_arrays(contents)
        environment = {name: value for name, value in os.environ.items() if name not in ONE_THREAD}
        process_state = ProcessState(
            sys.path[:], os.getcwd(), environment, torch.get_default_dtype()
        )
        # A module's globals may be unpicklable. If so, fall back to importing it in the worker.
        for by_value in (modules, set()):
            try:
                pickled = pack((make_chain, calls), by_value, self._arrays, keeps_sizes)
            except Exception as error:
                cause = f"it cannot be pickled ({describe_exception(error)})"
                continue
            libraries = [*list_libraries(modules), make_chain.__module__]
            chain = PickledChain(pickled, process_state, libraries)
            self._chains[chain.token] = chain
            if (failure := self._try_loading(chain)) is None:
                return chain
            cause = f"a worker cannot load it ({describe_exception(failure.error)})"
        raise Unsendable(cause)

    def copy(self, chain: PickledChain) -> PickledChain:
        """Return a chain that a worker loads separately, so that the two share no state."""
        other = PickledChain(chain.pickled, chain.process_state, chain.libraries)
        self._chains[other.token] = other
        return other

    def apply(self, chain: PickledChain, item: WorkItem, stopped: Stop | None = None) -> Reply:
        """Run `process_item` on the next free worker. Raises `WorkerDied`.

        Only a loader's own threads pass `stopped`, the signal of their epoch.
        """
        if stopped is None:
            return self._delegate(partial(self.apply, chain, item))
        worker = self._idle.get()
        try:
            worker = worker or self._start(chain.libraries)
            forget = {token for token in worker.tokens if token not in self._chains}
            worker.send(chain, forget, item)
            reply = worker.receive(chain, stopped)
        except BaseException as error:  # The pending reply must never be read.
            code = self._reap(worker) if worker else None
            self._idle.put(None)
            if isinstance(error, EOFError | ConnectionError):
                self._has_reported_death = True
                raise WorkerDied(_describe_exit(code)) from None
            raise
        try:
            results, failure = pickle.loads(reply)
            worker.tokens -= forget
            if failure is None or failure.position >= 0:
                worker.tokens.add(chain.token)
        finally:
            self._idle.put(worker)
        return results, failure and Failure(failure.position, failure.error.unpack())

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            workers = self._all
            self._all = []
        for worker in workers:
            worker.process.kill()
        while not self._idle.empty():
            if idle := self._idle.get():
                idle.process.connection.close()
        self._messenger.close()

    def _delegate(self, work: Callable[[Stop], Result]) -> Result:
        stopped = Stop()
        try:
            return self._messenger.submit(0, partial(work, stopped)).result()
        finally:
            stopped.set()

    def _try_loading(self, chain: PickledChain) -> Failure | None:
        try:
            return self.apply(chain, WorkItem([], [], [], False))[1]
        except WorkerDied as error:
            return Failure(-1, error)

    def _check_health(self) -> None:
        """Reap the workers that died while idle. Several deaths raise only one error."""
        waiting: list[_Worker | None] = []
        with contextlib.suppress(queue.Empty):
            while True:
                waiting.append(self._idle.get_nowait())
        # An idle worker sends nothing, so its connection is readable only if it has closed.
        dead = [worker for worker in waiting if worker and worker.process.connection.poll()]
        for worker in reversed(waiting):
            self._idle.put(None if worker in dead else worker)
        codes = [self._reap(worker) for worker in dead]
        is_unreported = not self._has_reported_death
        self._has_reported_death = False
        if codes and is_unreported:
            raise TransformError(
                f"A worker process died {_describe_exit(codes[0])}, between two epochs.",
                remedy="Iterating again starts a new one.",
            )

    def _start(self, libraries: list[str]) -> _Worker:
        worker = _Worker(ForkServer.find().fork(libraries, self.buffers.descriptor))
        with self._lock:
            self._all.append(worker)
            if self._is_closed:
                self._reap(worker)
        return worker

    def _reap(self, worker: _Worker) -> int | None:
        worker.process.connection.close()
        with self._lock:
            if worker not in self._all:
                return None
            self._all.remove(worker)
        return worker.process.kill()


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "for an unknown reason"
    if code >= 0:
        return f"with exit code {code}"
    hint = ", which often means that memory ran out" if -code == signal.SIGKILL else ""
    return f"of signal {-code} ({signal.strsignal(-code)}){hint}"
