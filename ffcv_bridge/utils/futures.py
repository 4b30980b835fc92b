"""A future and a stop signal that take no lock.

`concurrent.futures.Future` locks in Python code. Ctrl-C there leaves the lock held, and the thread
that has the result then waits for ever. Here Ctrl-C or the garbage collector may come at any line.
"""

import ctypes
import itertools
from collections.abc import Callable
from concurrent.futures import CancelledError
from queue import SimpleQueue
from typing import Generic, TypeVar

Result = TypeVar("Result", covariant=True)


class Stop:
    """The signal that an epoch was abandoned. Native code can read it as an int64 at `address`."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int64()
        self.address = ctypes.addressof(self._flag)
        self._waiters: set[SimpleQueue[None]] = set()

    def set(self) -> None:
        self._flag.value = 1
        for waiter in self._waiters.copy():
            waiter.put(None)

    def is_set(self) -> bool:
        return bool(self._flag.value)

    def wait_for(self, wake_ups: SimpleQueue[None]) -> None:
        """Return once `wake_ups` has an item, or this signal is set."""
        self._waiters.add(wake_ups)
        if not self.is_set():
            wake_ups.get()
        self._waiters.discard(wake_ups)


class Future(Generic[Result]):
    """The outcomes of `count` calls on other threads, which one thread collects once."""

    def __init__(self, count: int = 1) -> None:
        self._count = count
        self._results: dict[int, Result] = {}
        self._errors: dict[int, BaseException] = {}
        self._ended = itertools.count(1)
        self._wake_ups: SimpleQueue[None] = SimpleQueue()

    def run(self, number: int, function: Callable[[], Result]) -> None:
        """Make the call with this number, and record its outcome."""
        try:
            self._results[number] = function()
        except BaseException as error:
            self._errors[number] = error
        if next(self._ended) == self._count or self._errors:
            self._wake_ups.put(None)

    def results(self, stop: Stop) -> list[Result]:
        """Wait for all calls. Returns their results, or raises the error of the first that failed.

        That error does not wait for later calls, which may be stuck because of it. Raises
        `CancelledError` as soon as `stop` is set.
        """
        for number in range(self._count):
            while not (number in self._results or number in self._errors or stop.is_set()):
                stop.wait_for(self._wake_ups)
            if stop.is_set():
                raise CancelledError
            if number in self._errors:
                raise self._errors.pop(number)  # Kept, it would form a cycle with `self`.
        return [self._results[number] for number in range(self._count)]
