"""A thread pool with priorities, so that work for the oldest batch runs first."""

import heapq
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from ffcv_bridge.utils.futures import Future

Result = TypeVar("Result")

_JOIN_TIMEOUT_SECONDS = 2.0


def run_on_new_thread(function: Callable[[], Result]) -> Result:
    """Call `function` on a thread of its own. After Ctrl-C, that thread finishes by itself."""
    future: Future[Result] = Future()
    thread = threading.Thread(target=_settle, args=(future, function), daemon=True)
    thread.start()
    thread.join()
    return future.result()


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
        self._process = os.getpid()

    def submit(self, priority: int, function: Callable[[], object]) -> Future[Any]:
        """Queue a call. A lower `priority` goes first."""
        future: Future[Any] = Future()
        self._push(priority, [partial(_settle, future, function)])
        return future

    def submit_all(self, priority: int, functions: Sequence[Callable[[], object]]) -> Future[Any]:
        """Queue calls whose results are not needed. This costs far less than a future for each.

        The future is done when all have ended, so none of them may block.
        """
        future: Future[Any] = Future()
        errors: list[BaseException] = []
        ended = itertools.count(1)

        def run(function: Callable[[], object]) -> None:
            try:
                function()
            except BaseException as error:
                errors.append(error)
            if next(ended) == len(functions):
                future.set_exception(errors.pop()) if errors else future.set_result(None)

        self._push(priority, [partial(run, function) for function in functions])
        return future

    def _push(self, priority: int, calls: list[Callable[[], None]]) -> None:
        with self._lock:
            self._start()
            for call in calls:
                heapq.heappush(self._work, (priority, next(self._sequence), call))
            self._notice_change()
        self._wake(len(calls))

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
        """Called with the lock held, when the first call in the queue may be another one."""

    def close(self) -> None:
        if os.getpid() != self._process:  # A forked child has no threads, but may find a lock held.
            return
        with self._lock:
            self._is_closed = True
            threads = self._threads
            self._threads = []
            self._notice_change()
        self._wake_ups.put(None)
        join_threads(threads)

    def _serve(self) -> None:
        while self._serve_one():  # A separate call, so that an idle thread keeps no batch alive.
            pass
        self._wake_ups.put(None)  # Wake the next thread, so that it exits too.

    def _serve_one(self) -> bool:
        """Run one call, or wait. Wake-ups are only hints, so Ctrl-C in `submit` loses no work."""
        if not self._run_first_call():
            self._wake_ups.get()
        return not self._is_closed

    def _run_first_call(self) -> bool:
        """Returns whether there was one."""
        with self._lock:
            work = heapq.heappop(self._work) if self._work and not self._is_closed else None
            self._notice_change()
        if work is not None:
            work[-1]()
        return work is not None


def _settle(future: Future[object], function: Callable[[], object]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
