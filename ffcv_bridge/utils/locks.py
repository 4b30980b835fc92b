"""Keeps a forked child from inheriting a lock that is held by a thread which it does not have."""

import os
import threading
from contextlib import AbstractContextManager
from functools import partial
from typing import Protocol, cast

from ffcv_bridge.utils.undoing import ReentrantLock


class GlobalLock(ReentrantLock, AbstractContextManager[bool], Protocol):
    pass


def make_global_lock() -> GlobalLock:
    """Return a reentrant lock that is reset in a forked child."""
    lock = cast(GlobalLock, threading.RLock())
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # As `logging` does for its locks.
    return lock


def hold_across_forks(lock: ReentrantLock) -> None:
    """Make each fork wait for `lock`, whose state a child could not use half-changed.

    A fork takes such locks in reverse order of these calls, so name inner locks first.
    """
    release = partial(_release_after_fork, lock)
    os.register_at_fork(before=lock.acquire, after_in_parent=release)
    os.register_at_fork(after_in_child=partial(release, is_child=True))


def _release_after_fork(lock: ReentrantLock, is_child: bool = False) -> None:
    if lock._is_owned():
        lock.release()
    elif is_child:  # Ctrl-C ended the wait, and Python forked anyway.
        lock._at_fork_reinit()
