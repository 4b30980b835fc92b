"""The fork server, a process that workers are forked from, and the loader's handle on it.

Forking the training program is unsafe, as it has threads. `multiprocessing` would start a clean
process but rerun the user's script in it, and pools that spawn each worker pay the time and memory
of importing torch once per worker. The fork server starts clean, imports the libraries once, and
shares those pages with all the workers of all loaders. It runs until the program exits.

A request is one atomic message, which brings along the sockets for its replies. So no lock is
needed, and a request that is interrupted or abandoned cannot affect any other.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import pickle
import selectors
import signal
import socket
import struct
import subprocess
import sys
import traceback
import weakref
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import ClassVar, NamedTuple

from ffcv_bridge.loading.workers.worker import serve
from ffcv_bridge.utils.locks import make_global_lock
from ffcv_bridge.utils.undoing import Undo

_ONE_THREAD = {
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
_MAX_REQUEST_BYTES = 1 << 20
_NUMBER = struct.Struct("q")  # A reply: a process id, or an exit code.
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
from ffcv_bridge.loading.workers.fork_server import main
main(int(descriptor))
"""


class _Request(NamedTuple):
    """It comes with three descriptors: a worker's connection, control socket and memory file."""

    libraries: list[str]
    cores: set[int]  # The program may have bound itself to others since the fork server started.


def make_environment() -> dict[str, str]:
    """Return the environment variables for workers: the program's, with a few settings of ours."""
    return {**_KEEP_FREED_MEMORY, **os.environ, **_ONE_THREAD, "NO_ALBUMENTATIONS_UPDATE": "1"}


def _make_socket_pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=kind)
    for end in pair:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    return pair


class ForkServer:
    """The handle on this process's one fork server."""

    _current: ClassVar["ForkServer | None"] = None
    _lock: ClassVar = make_global_lock()

    @classmethod
    def find(cls) -> "ForkServer":
        """Return the fork server, after starting one if none is running."""
        with cls._lock:
            if cls._current is None or not cls._current.is_alive():
                cls._current = cls()
            return cls._current

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._requests, theirs = _make_socket_pair(socket.SOCK_SEQPACKET)
        paths = [os.path.abspath(path) for path in sys.path]
        with theirs, Undo() as undo:
            # The new process inherits the mask, and so is safe until it has set its handlers.
            earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            undo.add(signal.pthread_sigmask, signal.SIG_SETMASK, earlier)
            signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
            arguments = str(theirs.fileno()), str(self._owner), *paths
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=make_environment(),
                start_new_session=True,  # Ctrl-C is for the training program to handle.
            )
        weakref.finalize(self, _end, self._process, self._requests, self._owner)

    def is_alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def fork(self, libraries: list[str], memory: int) -> "WorkerProcess":
        """Start a worker that maps the file `memory`. Raises `EOFError` if the server has died."""
        request = pickle.dumps(_Request(libraries, os.sched_getaffinity(0)))
        channel, their_channel = _make_socket_pair(socket.SOCK_STREAM)
        control, their_control = _make_socket_pair(socket.SOCK_SEQPACKET)
        with channel, control:
            with their_channel, their_control:
                descriptors = their_channel.fileno(), their_control.fileno(), memory
                socket.send_fds(self._requests, [request], descriptors)
            while not wait([control], 1.0):
                if not self.is_alive():  # A child that was forked just now may hold their end.
                    raise EOFError
            if not (reply := control.recv(_NUMBER.size)):
                raise EOFError
            (process,) = _NUMBER.unpack(reply)
            return WorkerProcess(process, Connection(channel.detach()), control.detach(), self)


def _end(process: subprocess.Popen[bytes], requests: socket.socket, owner: int) -> None:
    requests.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()


class WorkerProcess:
    """The handle on a worker. The fork server kills the worker once the handle has gone."""

    def __init__(self, pid: int, connection: Connection, control: int, server: ForkServer) -> None:
        self.pid = pid
        self.connection = connection
        self._control = Connection(control)
        self._server = server

    def has_died(self) -> bool:
        try:
            status = Path(f"/proc/{self.pid}/stat").read_text()
        except OSError:
            return not self._server.is_alive()
        return status.rpartition(")")[2].split()[0] == "Z"

    def kill(self) -> int | None:
        """End the worker, and return its exit code if that is known. Call this only once."""
        with self._control as control, contextlib.suppress(OSError, struct.error):
            os.write(control.fileno(), b"\0")  # A forked child may keep the socket from closing.
            while not control.poll(1.0):
                if not self._server.is_alive():
                    return None
            return _NUMBER.unpack(os.read(control.fileno(), _NUMBER.size))[0]
        return None


def main(descriptor: int) -> None:
    """Start a worker for each request, and end it when its control socket becomes readable."""
    requests = socket.socket(fileno=descriptor)
    selector = selectors.PollSelector()
    selector.register(requests, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is not requests:
                selector.unregister(key.fd)
                _kill(key.data, key.fd)
                continue
            message, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 3)
            if len(descriptors) < 3:  # The program has exited, or no more files can be opened.
                os._exit(0)
            channel, control, memory = descriptors
            sockets = [other.fd for other in selector.get_map().values()]
            process = _fork(pickle.loads(message), channel, memory, [control, *sockets])
            selector.register(control, selectors.EVENT_READ, process)
            _reply(control, process)


def _reply(control: int, number: int) -> None:
    with contextlib.suppress(OSError):  # The program has stopped waiting.
        os.write(control, _NUMBER.pack(number))


def _kill(process: int, control: int) -> None:
    os.kill(process, signal.SIGKILL)
    with contextlib.suppress(OSError):  # Closing a socket with unread data would lose the reply.
        os.read(control, 1)
    _reply(control, os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))
    os.close(control)


def _fork(request: _Request, channel: int, memory: int, own_sockets: list[int]) -> int:
    for library in request.libraries:
        with contextlib.suppress(Exception):  # The worker reports the error, if it matters.
            module = importlib.import_module(library)
            if library.startswith("ffcv_bridge.") and hasattr(module, "preload"):
                module.preload()
    gc.freeze()  # Otherwise each worker's collector would write to, and copy, every shared page.
    fork_server = os.getpid()
    if process := os.fork():
        os.close(channel)
        os.close(memory)
        return process
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for descriptor in own_sockets:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, request.cores)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.enable()
        if os.getppid() == fork_server:
            serve(Connection(channel), memory)
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)
