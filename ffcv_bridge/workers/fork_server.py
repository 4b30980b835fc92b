"""The fork server, a process that workers are forked from, and the loader's handle on it.

Forking the training program is unsafe, as it has threads. `multiprocessing` would start a clean
process but rerun the user's script in it, and pools that spawn each worker pay the time and memory
of importing torch once per worker. The fork server starts clean, imports the libraries once, and
shares those pages with all the workers of all loaders.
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

# By default glibc returns a sample's temporaries to the OS, so the next sample page-faults again.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_PR_SET_PDEATHSIG = 1
# Schedulers send these to every process of a job, so that the program can save a checkpoint. If the
# program does not handle one, it exits, and the workers exit with it.
_JOB_SIGNALS = [
    int(getattr(signal, f"SIG{name}"))
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "XCPU")
]
# The parent check starts before the imports, so that a parent killed during them leaves no orphan.
# A no-op handler, unlike SIG_IGN, is not inherited by the programs that a transform runs.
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
    """Block job signals. A new process inherits the mask, and is safe until it sets handlers."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class ForkServer:
    """The handle on this process's one fork server, which runs while any loader has workers."""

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
        self._request_lock = threading.Lock()
        self._requesting_thread: int | None = None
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
        """Start a worker that maps the file `memory`. Return its pid and a connection to it."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process = self._request(libraries, theirs.fileno(), memory)
            return process, Connection(ours.detach())

    def release(self, process: int | None) -> int | None:
        """Undo one `acquire`, and kill the worker `process` if it is still running.

        Returns the worker's exit code, or None if that is unknown.
        """
        code = None
        # The garbage collector may call this during a request by this same thread. The worker
        # then exits by itself when its connection closes.
        if process is not None and self._requesting_thread != threading.get_ident():
            with contextlib.suppress(EOFError, OSError):
                code = self._request(process)
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._process.kill()
                self._process.wait()
                self._connection.close()
        return code

    def _request(self, request: Any, *descriptors: int) -> int:
        with self._request_lock:
            try:
                self._requesting_thread = threading.get_ident()
                self._connection.send(request)
                for descriptor in descriptors:
                    send_handle(self._connection, descriptor, self._process.pid)
                return self._connection.recv()
            except BaseException:
                self._process.kill()  # Its late reply would be mistaken for the next request's.
                self._process.wait()
                raise
            finally:
                self._requesting_thread = None


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = connection.recv()
            connection.send(
                _kill(request) if isinstance(request, int) else _fork(request, connection)
            )
    os._exit(0)


def _kill(process: int) -> int:
    os.kill(process, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def _fork(libraries: list[str], connection: Connection) -> int:
    descriptor, memory = recv_handle(connection), recv_handle(connection)
    for library in libraries:
        with contextlib.suppress(Exception):  # The worker reports the error, if it matters.
            module = importlib.import_module(library)
            if library.startswith("ffcv_bridge.") and hasattr(module, "preload"):
                module.preload()
    gc.freeze()  # Otherwise each worker's collector would write to, and copy, every shared page.
    fork_server = os.getpid()
    if process := os.fork():
        os.close(descriptor)
        os.close(memory)
        return process
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        connection.close()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.enable()
        if os.getppid() == fork_server:
            serve(Connection(descriptor), memory)
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)
