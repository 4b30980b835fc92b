"""Processes that fill the kernel cache on the other cores, as Numba compiles on one thread.

Nothing is ever read from them. The program finds their results in the cache, and compiles whatever
is not there, so they may fail or be killed at any time.
"""

import contextlib
import os
import pickle
import platform
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence

import numba

from ffcv_bridge.compiler.kernels.vm.cache import claim, find_cache_folder
from ffcv_bridge.utils.cores import count_cores
from ffcv_bridge.utils.undoing import Undo

_JOBS_PER_PROCESS = 2  # A process takes about as long to start as a kernel takes to compile.
_MAX_JOB_BYTES = 1 << 16
_MAX_IDLE_SECONDS = 30  # A child that the program has forked may keep the socket open.
# The kernels' modules import torch for their lowerings, and Numba imports SciPy if it can. Both
# take long. Code that did depend on either would get another digest, and so would never be loaded.
BOOTSTRAP = """
import sys, unittest.mock
sys.path[:] = sys.argv[1:]
sys.modules.update(torch=unittest.mock.MagicMock(), scipy=None)
"""
_SERVE = "from ffcv_bridge.compiler.kernels.vm.compile_pool import serve; serve()"


class CompilePool:
    """A queue of jobs, and as many processes as they need. Those are killed when `undo` ends."""

    def __init__(self, undo: Undo) -> None:
        self._undo = undo
        self._count = 0
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._ours.setblocking(False)
        undo.add(self._ours.close)
        undo.add(self._theirs.close)

    @classmethod
    def start(cls, undo: Undo) -> "CompilePool | None":
        """Return None if the results could not be shared, or this machine has a pool already."""
        with contextlib.suppress(OSError):
            if find_cache_folder() and claim(f"pool-{platform.node()}", undo):
                return cls(undo)
        return None

    def offer(self, jobs: Sequence[Callable[[], object]]) -> None:
        """Queue picklable jobs. Those that do not fit in the socket's buffer are dropped."""
        with contextlib.suppress(OSError):
            while self._count < min(count_cores() - 1, len(jobs) // _JOBS_PER_PROCESS):
                self._start_process()
            for job in jobs:
                self._ours.send(pickle.dumps(job))

    def _start_process(self) -> None:
        settings = {"NUMBA_CACHE_DIR": str(numba.config.CACHE_DIR), "OPENBLAS_NUM_THREADS": "1"}
        process = subprocess.Popen(
            [sys.executable, "-c", BOOTSTRAP + _SERVE, *map(os.path.abspath, sys.path)],
            stdin=self._theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings,
            start_new_session=True,  # Ctrl-C is for the training program to handle.
        )
        self._undo.add(process.wait)
        self._undo.add(process.kill)
        self._count += 1


def serve() -> None:
    """Run the jobs that this process takes from the queue, which is its standard input."""
    queue = socket.socket(fileno=0)
    queue.settimeout(_MAX_IDLE_SECONDS)
    while job := queue.recv(_MAX_JOB_BYTES):
        with contextlib.suppress(Exception):  # The program meets the same error, if it matters.
            pickle.loads(job)()
