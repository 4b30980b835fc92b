"""A future that takes no lock.

`concurrent.futures.Future` locks in Python code. Ctrl-C there leaves the lock held, and the thread
that has the result then waits for ever.
"""

from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Future(Generic[Result]):
    """The outcome of work on another thread, which sets it once."""

    _result: Result

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._is_done = False
        self._callbacks: list[Callable[[Future[Result]], object]] = []

    def done(self) -> bool:
        return self._is_done

    def result(self, timeout: float | None = None) -> Result:
        """Wait, and return or raise the outcome. Raises `queue.Empty` after `timeout` seconds."""
        if not self._is_done:
            waiter: SimpleQueue[None] = SimpleQueue()
            self.add_done_callback(lambda _: waiter.put(None))
            waiter.get(timeout=timeout)
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            del self  # The error's traceback holds this frame, which would make a cycle.

    def add_done_callback(self, callback: Callable[["Future[Result]"], object]) -> None:
        self._callbacks.append(callback)
        if self._is_done:
            self._run_callbacks()

    def set_result(self, result: Result) -> None:
        self._result = result
        self._is_done = True
        self._run_callbacks()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self._is_done = True
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # The other thread took the last one.
                return
            callback(self)
