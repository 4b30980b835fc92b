"""The process that workers are forked from, and the loader's handle on it.

Forking the training program is unsafe, as it has threads. `multiprocessing` would start a clean
process but run the user's script again in it, and pools that spawn each worker pay for importing
torch, in seconds and in memory, once for each. The nursery is clean, imports the libraries once,
and shares those pages with all the workers of all loaders.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, ClassVar, Self

from ffcv_bridge.locks import make_global_lock
from ffcv_bridge.workers.worker import serve

ONE_THREAD = {
    "MKL_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}

# By default glibc hands a sample's temporaries back to the system, and the next sample's fault in.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_PR_SET_PDEATHSIG = 1
# Schedulers send these to every process of a job, so that the program can save a checkpoint. If it
# does not handle one, it ends, and the workers end with it.
_JOB_SIGNALS = [
    int(getattr(signal, f"SIG{name}"))
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "XCPU")
]
# The watcher comes before the imports, so that a parent killed during them leaves nothing behind.
# A handler that does nothing, unlike SIG_IGN, does not pass to the programs that a transform runs.
_BOOTSTRAP = f"""
import os, signal, sys
descriptor, parent, *sys.path[:] = sys.argv[1:]
for number in {_JOB_SIGNALS}:
    signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
signal.signal(signal.SIGALRM, lambda *_: os.getppid() == int(parent) or os._exit(0))
signal.setitimer(signal.ITIMER_REAL, 0.25, 0.25)
from ffcv_bridge.workers.fork_server import main
main(int(descriptor))
"""


@contextlib.contextmanager
def _blocking_job_signals() -> Iterator[None]:
    """A new process inherits the block, which protects it until it has its handlers."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class ForkServer:
    """One for the whole process, alive while any loader has workers."""

    _current: ClassVar[Any] = None
    _lock: ClassVar[Any] = make_global_lock()

    @classmethod
    def acquire(cls) -> Self:
        with cls._lock:
            if cls._current is None or not cls._current.is_alive():
                cls._current = cls()
            cls._current._users += 1
            return cls._current

    def __init__(self) -> None:
        self._users = 0
        self._owner = os.getpid()
        self._conversation = threading.Lock()
        self._speaker: int | None = None
        ours, theirs = socket.socketpair()
        paths = [os.path.abspath(path) for path in sys.path]
        with theirs, _blocking_job_signals():
            arguments = str(theirs.fileno()), str(self._owner), *paths
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={
                    **_KEEP_FREED_MEMORY,
                    **os.environ,
                    **ONE_THREAD,
                    "NO_ALBUMENTATIONS_UPDATE": "1",
                },
                start_new_session=True,  # Ctrl-C is for the training program to handle.
            )
        self._connection = Connection(ours.detach())

    def is_alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def fork(self, libraries: list[str], memory: int) -> tuple[int, Connection]:
        """Start a worker that maps the file `memory`. Returns its process id and a line to it."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = self._ask(libraries, theirs.fileno(), memory)
            return process, Connection(ours.detach())

    def release(self, process: int | None) -> int | None:
        """Undo one `acquire`, killing the worker that it was for unless that has died.

        Returns the worker's exit code, if it can be learnt.
        """
        code = None
        # The garbage collector may call this in the middle of this thread's own conversation. The
        # worker then ends by itself, when its line closes.
        if process is not None and self._speaker != threading.get_ident():
            with contextlib.suppress(EOFError, OSError):
                code = self._ask(process)
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._process.kill()
                self._process.wait()
                self._connection.close()
        return code

    def _ask(self, request: Any, *descriptors: int) -> int:
        with self._conversation:
            try:
                self._speaker = threading.get_ident()
                self._connection.send(request)
                for descriptor in descriptors:
                    send_handle(self._connection, descriptor, self._process.pid)
                return self._connection.recv()
            except BaseException:
                self._process.kill()  # Its answer would be taken for that to the next request.
                self._process.wait()
                raise
            finally:
                self._speaker = None


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = connection.recv()
            connection.send(
                _end(request) if isinstance(request, int) else _fork(request, connection)
            )
    os._exit(0)


def _end(process: int) -> int:
    os.kill(process, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def _fork(libraries: list[str], connection: Connection) -> int:
    line, memory = recv_handle(connection), recv_handle(connection)
    for library in libraries:
        with contextlib.suppress(Exception):  # The worker will report it, if it matters.
            importlib.import_module(library)
    gc.freeze()  # Or the workers' collectors would write to, and so copy, every shared page.
    fork_server = os.getpid()
    if process := os.fork():
        os.close(line)
        os.close(memory)
        return process
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        connection.close()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.enable()
        if os.getppid() == fork_server:
            serve(Connection(line), memory)
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)
