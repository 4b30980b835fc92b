"""Scopes that undo temporary changes to global state, wherever Ctrl-C arrives.

`try`/`finally` cannot promise that: an interrupt may come just before the `try`, or inside the
`finally`. Here each change is logged before it is made, and stays in its thread's log until it has
been undone. So a scope also undoes whatever the scopes inside it have left, and an entry point
needs only a bare `with Undo():` to cover all the code that it calls.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol, Self


class ReentrantLock(Protocol):
    def acquire(self) -> bool: ...
    def release(self) -> None: ...
    def _is_owned(self) -> bool: ...
    def _at_fork_reinit(self) -> None: ...


class _OpenScopes(threading.local):
    def __init__(self) -> None:
        self.stack: list[Undo] = []


_open = _OpenScopes()


class Undo:
    """A scope that runs its actions on exit, the last one first."""

    def __init__(self) -> None:
        self._stack = _open.stack
        self._actions: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        self._stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        while self in self._stack:  # Otherwise an outer scope has closed this one.
            actions = self._stack[-1]._actions
            while actions:
                try:
                    actions[-1]()
                except Exception:  # Unlike an interrupted action, a failed one is not repeated.
                    actions.pop()
                    self.__exit__()
                    raise
                actions.pop()
            self._stack.pop()

    def add(self, action: Callable[..., object], *arguments: object) -> None:
        """Call this before the change. The action may run twice, or without the change."""
        self._actions.append(partial(action, *arguments))

    def set(self, owner: object, name: str, value: object) -> None:
        """Assign an attribute until the scope ends."""
        self.add(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def hold(self, lock: ReentrantLock) -> None:
        """Hold `lock` until the scope ends."""
        if not lock._is_owned():
            self.add(_release, lock)
            lock.acquire()

    def release_leaked(self, lock: ReentrantLock) -> None:
        """Release `lock` at the end, if code inside the scope has left it held."""
        if not lock._is_owned():
            self.add(_release, lock)


def _release(lock: ReentrantLock) -> None:
    while lock._is_owned():
        lock.release()
