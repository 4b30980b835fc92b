"""A pool of threads that serves the oldest batch first."""

import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

_STOP = -1
_PATIENCE_SECONDS = 2.0


def count_cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No cgroup, or a quota of "max".
        return cores


def join_threads(threads: Iterable[threading.Thread]) -> None:
    """Wait for threads that were told to stop. One stuck in the user's code is left behind."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():  # The garbage collector runs on any thread.
            thread.join(max(deadline - time.monotonic(), 0))


class Threads:
    """Daemon threads, started at the first use.

    `ThreadPoolExecutor` has no priorities, and finishes all queued work before Python may exit.
    """

    def __init__(self, count: int, name: str) -> None:
        self.count = count
        self._name = name
        self._queue: queue.PriorityQueue[Any] = queue.PriorityQueue()
        self._tickets = itertools.count()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._is_closed = False

    def submit(self, priority: int, function: Callable[[], Any]) -> Future[Any]:
        """Queue a call. A lower `priority`, from 0 up, goes first."""
        future: Future[Any] = Future()
        with self._lock:
            if self._is_closed:
                raise RuntimeError("The loader is closed.")
            while len(self._threads) < self.count:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
            self._queue.put((priority, next(self._tickets), future, function))
        return future

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            threads, self._threads = self._threads, []
        for _ in threads:
            self._queue.put((_STOP, next(self._tickets), None, None))
        join_threads(threads)

    def _serve(self) -> None:
        while self._serve_one():  # A call of its own, so that an idle thread holds on to no batch.
            pass

    def _serve_one(self) -> bool:
        priority, _, future, function = self._queue.get()
        if priority == _STOP:
            return False
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        return True
