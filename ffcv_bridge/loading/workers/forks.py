"""Tell whether a process that the program has forked is still running."""

import contextlib
import os
import select
import weakref
from collections.abc import Callable


class Child:
    """A process that is about to be forked. It inherits a pipe, which closes when it exits."""

    def __init__(self) -> None:
        self._ours, self.theirs = os.pipe()
        weakref.finalize(self, os.close, self._ours).atexit = False

    def is_running(self) -> bool:
        poller = select.poll()
        poller.register(self._ours, select.POLLHUP)
        return not poller.poll(0)


_listeners: list[weakref.WeakMethod[Callable[[Child], None]]] = []
_forking: list[Child] = []


def announce_forks(method: Callable[[Child], None]) -> None:
    """Call a method before each fork, for as long as its object lives."""
    _listeners.append(weakref.WeakMethod(method, _listeners.remove))


def _before_fork() -> None:
    if methods := [method for listener in _listeners.copy() if (method := listener())]:
        _forking.append(child := Child())
        for method in methods:
            method(child)


def _after_fork() -> None:
    with contextlib.suppress(IndexError):
        os.close(_forking.pop(0).theirs)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_forking.clear)
