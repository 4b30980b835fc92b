"""A thread pool with priorities, so that work for the oldest batch runs first.

Our threads are daemons, so that one that is stuck in the user's code cannot keep Python from
exiting. Whoever starts one must pass it to `join_threads`, before Python exits.
"""

import ctypes
import heapq
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from ffcv_bridge.utils.futures import Future, Stop

Result = TypeVar("Result")

_JOIN_SECONDS = 2.0
_EXIT_SECONDS = 10.0


def run_on_new_thread(function: Callable[[Stop], Result]) -> Result:
    """Call `function` on a thread of its own. Ctrl-C sets its argument, and leaves it to finish."""
    future: Future[Result] = Future()
    stop = Stop()
    thread = threading.Thread(target=future.run, args=(0, partial(function, stop)), daemon=True)
    try:
        thread.start()
        return future.results(stop)[0]
    finally:
        stop.set()
        join_threads([thread])


def join_threads(threads: Sequence[threading.Thread]) -> None:
    """Join threads that were told to stop. One that takes long is left until Python exits."""
    if busy := _join(threads, _JOIN_SECONDS):
        # Unlike `atexit.register`, this works even if Python's exit handlers are already running.
        weakref.finalize(threading.main_thread(), _interrupt, busy)


def _interrupt(threads: Sequence[threading.Thread]) -> None:
    """Raise `SystemExit` in threads, and wait for them to come back from native code.

    Python kills a daemon thread that wants the GIL after the exit handlers have run. If the thread
    is inside C++ code such as torch's, that aborts the process.
    """
    for thread in filter(threading.Thread.is_alive, threads):
        identity = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))
    _join(threads, _EXIT_SECONDS)


def _join(threads: Sequence[threading.Thread], seconds: float) -> list[threading.Thread]:
    """Return the threads that are still running after `seconds`."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        # The garbage collector may call this on any thread, and Ctrl-C can leave one unstarted.
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
    return [thread for thread in threads if thread.is_alive()]


class Threads:
    """A priority pool of threads, which are started on first use.

    `ThreadPoolExecutor` has no priorities, and finishes all queued work before Python may exit.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        # `close` may be called by the garbage collector at any point, even inside a method of a
        # `PriorityQueue`, whose lock would then deadlock. `SimpleQueue` is reentrant.
        self._work: list[tuple[int, int, partial[None]]] = []  # A heap.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sequence = itertools.count()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._is_closed = False
        self._process = os.getpid()

    def submit(self, priority: int, *functions: Callable[[], Result]) -> Future[Result]:
        """Queue one or more calls. A lower `priority` goes first."""
        future: Future[Result] = Future(len(functions))
        with self._lock:
            self._start()
            for number, function in enumerate(functions):
                call = partial(future.run, number, function)
                heapq.heappush(self._work, (priority, next(self._sequence), call))
            self._notice_change()
        self._wake(len(functions))
        return future

    def close(self) -> None:
        if os.getpid() != self._process:  # A forked child has no threads, but may find a lock held.
            return
        with self._lock:
            self._is_closed = True
            self._notice_change()
        self._wake_ups.put(None)
        join_threads(self._threads)

    def _start(self) -> None:
        if self._is_closed:
            raise RuntimeError("The loader is closed.")
        while len(self._threads) < self.count:
            thread = threading.Thread(target=self._serve, name="ffcv-bridge", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _wake(self, count: int) -> None:
        """Busy threads leave their wake-ups in the queue, which never needs more than one each."""
        for _ in range(min(count, self.count - self._wake_ups.qsize())):
            self._wake_ups.put(None)

    def _notice_change(self) -> None:
        """Tells `ProgramThreads`, under the lock, that the queue has changed or was closed."""

    def _serve(self) -> None:
        while not self._is_closed:
            self._serve_one()  # A separate call, so that an idle thread keeps no batch alive.
        self._wake_ups.put(None)  # Wake the next thread, so that it exits too.

    def _serve_one(self) -> None:
        """Run one call, or wait. Wake-ups are only hints, so Ctrl-C in `submit` loses no work."""
        if not self._run_first_call():
            self._wake_ups.get()

    def _run_first_call(self) -> bool:
        """Returns whether there was one."""
        with self._lock:
            if self._is_closed or not self._work:
                return False
            _, _, call = heapq.heappop(self._work)
            self._notice_change()
        call()
        return True
