"""A loader's pool of worker processes, which run the transforms that are not compiled."""

import contextlib
import itertools
import os
import pickle
import signal
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.reduction import send_handle
from queue import SimpleQueue

import torch

from ffcv_bridge.adapters.calling.calls import Call, Chain
from ffcv_bridge.adapters.calling.contents import resizes_arrays, walk
from ffcv_bridge.loading.workers.arrays import ArrayStore
from ffcv_bridge.loading.workers.buffers import SharedBuffers
from ffcv_bridge.loading.workers.fork_server import ForkServer, WorkerProcess, make_environment
from ffcv_bridge.loading.workers.pickling import (
    Pickled,
    list_libraries,
    list_modules,
    pack,
    pack_reply,
)
from ffcv_bridge.loading.workers.remote import answer, find_obstacle
from ffcv_bridge.loading.workers.worker import (
    QUERY,
    Apply,
    Failure,
    Load,
    ProcessState,
    Reply,
    WorkItem,
)
from ffcv_bridge.utils.errors import TransformError, describe_exception
from ffcv_bridge.utils.futures import Stop
from ffcv_bridge.utils.threads import run_on_new_thread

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
    token: int = field(default_factory=_tokens.__next__, init=False)


class _Worker:
    """The loader's side of the conversation with one worker."""

    def __init__(self, process: WorkerProcess) -> None:
        self.process = process
        self._connection = process.connection
        self._loaded: dict[int, weakref.ref[PickledChain]] = {}  # By token.

    def apply(self, chain: PickledChain, item: WorkItem, stopped: Stop) -> Reply:
        if chain.token not in self._loaded and (failure := self._load(chain, stopped)):
            return [], failure
        try:
            request = self._pack(Apply(chain.token, item))
        except Exception as error:  # The samples are objects that cannot be pickled.
            return [], Failure(error)
        self._connection.send_bytes(request)
        return self._receive(chain, stopped)

    def _pack(self, request: Load | Apply) -> bytes:
        """Pickle a request, with the tokens of the chains that the worker must drop before it."""
        forget = [token for token, loaded in self._loaded.items() if loaded() is None]
        message = pickle.dumps((forget, request), pickle.HIGHEST_PROTOCOL)
        for token in forget:
            del self._loaded[token]
        return message

    def _load(self, chain: PickledChain, stopped: Stop) -> Failure | None:
        files = {region.file.descriptor for region in chain.pickled.regions}
        regions = [(file.descriptor, *rest) for file, *rest in chain.pickled.regions]
        request = Load(chain.token, chain.pickled.data, chain.process_state, list(files), regions)
        self._connection.send_bytes(self._pack(request))
        for descriptor in request.descriptors:
            send_handle(self._connection, descriptor, self.process.pid)
        _, failure = self._receive(chain, stopped)
        if failure is None:
            self._loaded[chain.token] = weakref.ref(chain)
        return failure

    def _receive(self, chain: PickledChain, stopped: Stop) -> Reply:
        """Wait for the worker's reply, answering its queries in the meantime."""
        while (message := self._receive_message(stopped)).startswith(QUERY):
            try:
                value = pack_reply(answer(pickle.loads(message[1:]), chain.pickled.main_objects))
            except Exception as error:
                value = pack_reply(Failure(error))
            self._connection.send_bytes(value)
        return pickle.loads(message)

    def _receive_message(self, stopped: Stop) -> bytes:
        """Wait for a message. Once `stopped` is set, give up soon: the worker may be stuck."""
        is_unwanted = False
        while not self._connection.poll(_GRACE_SECONDS):
            if is_unwanted:
                raise CancelledError
            is_unwanted = stopped.is_set()
            if self.process.has_died():  # A child of the dead worker can hold its connection open.
                raise EOFError
        return self._connection.recv_bytes()


class Workers:
    """Up to `count` processes, each started when there is work for it and replaced if it dies.

    The program's own threads never talk to a worker, as Ctrl-C could leave a message half read.
    There is no lock, as the garbage collector may call `close` at any point. A worker belongs to
    the thread that takes it from `_idle`, and is killed by the one that takes it from `_alive`.
    """

    def __init__(self, count: int, buffers: SharedBuffers, arrays: ArrayStore) -> None:
        self.buffers = buffers
        self._arrays = arrays
        self._permits: SimpleQueue[None] = SimpleQueue()  # A thread needs one to use a worker.
        for _ in range(count):
            self._permits.put(None)
        self._idle: list[_Worker] = []
        self._alive: list[_Worker] = []
        self._is_closed = False
        self._has_reported_death = False

    def send(
        self, calls: Sequence[Call], owner: int, make_chain: Callable[..., Chain] = Chain
    ) -> PickledChain:
        """Pickle `calls` and make sure that a worker can load them, or raise `Unsendable`.

        `owner` is the `id()` of the loader that the calls belong to.
        """
        self._check_health()
        contents = list(walk(calls))
        if obstacle := find_obstacle(contents, owner):
            raise Unsendable(obstacle)
        modules = list_modules(contents)
        libraries = [*list_libraries(modules), make_chain.__module__]
        keeps_sizes = not resizes_arrays(contents)
        dtype = torch.get_default_dtype()
        process_state = ProcessState(sys.path[:], os.getcwd(), make_environment(), dtype)
        # A module's globals may be unpicklable. If so, fall back to importing it in the worker.
        for by_value in (modules, set()):
            try:
                pickled = pack((make_chain, calls), by_value, self._arrays, keeps_sizes)
            except Exception as error:
                cause = f"it cannot be pickled ({describe_exception(error)})"
                continue
            chain = PickledChain(pickled, process_state, libraries)
            if (failure := self._try_loading(chain)) is None:
                return chain
            cause = f"a worker cannot load it ({describe_exception(failure.error)})"
        raise Unsendable(cause)

    def copy(self, chain: PickledChain) -> PickledChain:
        """Return a chain that a worker loads separately, so that the two share no state."""
        return replace(chain)  # It gets a new token.

    def apply(self, chain: PickledChain, item: WorkItem, stopped: Stop | None = None) -> Reply:
        """Run `process_item` on the next free worker. Raises `WorkerDied`.

        Only a loader's own threads pass `stopped`, the signal of their epoch.
        """
        if stopped is None:
            return run_on_new_thread(partial(self.apply, chain, item))
        worker = None
        self._permits.get()
        try:
            worker = self._take(chain.libraries)
            reply = worker.apply(chain, item, stopped)
            self._idle.append(worker)
            return reply
        except BaseException as error:  # The pending reply must never be read.
            code = self._kill(worker) if worker else None
            if isinstance(error, EOFError | ConnectionError):
                self._has_reported_death = True
                raise WorkerDied(_describe_exit(code)) from None
            raise
        finally:
            self._permits.put(None)

    def close(self) -> None:
        self._is_closed = True
        for worker in self._alive.copy():
            self._kill(worker)
        self._idle.clear()

    def _try_loading(self, chain: PickledChain) -> Failure | None:
        try:
            return self.apply(chain, WorkItem([], [], [], False))[1]
        except WorkerDied as error:
            return Failure(error)

    def _check_health(self) -> None:
        """Remove the workers that died while idle. Several deaths raise only one error."""
        codes = [
            self._kill(worker)
            for worker in self._idle.copy()
            if worker.process.has_died() and _remove(self._idle, worker)
        ]
        is_unreported = not self._has_reported_death
        self._has_reported_death = False
        if codes and is_unreported:
            raise TransformError(
                f"A worker process died {_describe_exit(codes[0])}, between two epochs.",
                remedy="Iterating again starts a new one.",
            )

    def _take(self, libraries: list[str]) -> _Worker:
        """Return the idle worker that was used last, or else a new one."""
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        worker = _Worker(ForkServer.find().fork(libraries, self.buffers.descriptor))
        self._alive.append(worker)
        if self._is_closed:
            self._kill(worker)
        return worker

    def _kill(self, worker: _Worker) -> int | None:
        return worker.process.kill() if _remove(self._alive, worker) else None


def _remove(workers: list[_Worker], worker: _Worker) -> bool:
    """Returns False if another thread has removed the worker first."""
    try:
        workers.remove(worker)
    except ValueError:
        return False
    return True


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "for an unknown reason"
    if code >= 0:
        return f"with exit code {code}"
    hint = ", which often means that memory ran out" if -code == signal.SIGKILL else ""
    return f"of signal {-code} ({signal.strsignal(-code)}){hint}"
