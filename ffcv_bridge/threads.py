"""A thread pool with priorities, so that work for the oldest batch runs first."""

import heapq
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

_JOIN_TIMEOUT_SECONDS = 2.0


def join_threads(threads: Iterable[threading.Thread]) -> None:
    """Join threads that were told to stop, and abandon any that is stuck in the user's code."""
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    for thread in threads:
        # The garbage collector may call this on any thread, and Ctrl-C can leave one unstarted.
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))


class Threads:
    """A priority pool of daemon threads, which are started on first use.

    `ThreadPoolExecutor` has no priorities, and finishes all queued work before Python may exit.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        # `close` may be called by the garbage collector at any point, even inside a method of a
        # `PriorityQueue`, whose lock would then deadlock. `SimpleQueue` is reentrant.
        self._work: list[Any] = []
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sequence = itertools.count()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._is_closed = False

    def submit(self, priority: int, function: Callable[[], Any]) -> Future[Any]:
        """Queue a call. A lower `priority` goes first."""
        future: Future[Any] = Future()
        with self._lock:
            if self._is_closed:
                raise RuntimeError("The loader is closed.")
            while len(self._threads) < self.count:
                thread = threading.Thread(target=self._serve, name="ffcv-bridge", daemon=True)
                thread.start()
                self._threads.append(thread)
            heapq.heappush(self._work, (priority, next(self._sequence), future, function))
        self._wake_ups.put(None)
        return future

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            threads, self._threads = self._threads, []
        self._wake_ups.put(None)
        join_threads(threads)

    def _serve(self) -> None:
        while self._serve_one():  # A separate call, so that an idle thread keeps no batch alive.
            pass

    def _serve_one(self) -> bool:
        """Run one call, or wait. Wake-ups are only hints, so Ctrl-C in `submit` loses no work."""
        with self._lock:
            work = heapq.heappop(self._work) if self._work and not self._is_closed else None
        if work is None:
            self._wake_ups.get()
            if self._is_closed:
                self._wake_ups.put(None)  # Wake the next thread, so that it exits too.
            return not self._is_closed
        _, _, future, function = work
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        return True
