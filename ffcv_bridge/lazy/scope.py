"""What each thread knows about the compiled call that it is in."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ffcv_bridge.lazy.log import Log

if TYPE_CHECKING:
    from ffcv_bridge.lazy.batches.fetch import Fetch

Result = TypeVar("Result")


class _Scope(threading.local):
    is_active = False  # Whether hooks act on real values too.
    is_seeded = False  # Whether a loader has seeded every generator for this sample.
    keeps_files = False  # Whether JPEGs are lazy until their first change, and nothing else is.
    log: Log | None = None
    fetch: "Fetch | None" = None  # Set while a `DataLoader` makes a batch.


scope = _Scope()
os.register_at_fork(after_in_child=lambda: vars(scope).clear())  # A worker starts outside any call.


def limit_memory() -> None:
    """Call this before making a new source, and never while a lazy value is being changed."""
    if scope.fetch:
        scope.fetch.limit_memory()


def run_in_scope(
    function: Callable[[], Result], is_active: bool, log: Log | None, is_seeded: bool = False
) -> Result:
    earlier = scope.is_active, scope.log, scope.is_seeded
    try:
        scope.is_active, scope.log, scope.is_seeded = is_active, log, is_seeded
        return function()
    finally:
        scope.is_active, scope.log, scope.is_seeded = earlier


def run_unhooked(function: Callable[[], Result]) -> Result:
    """Call a function that needs the libraries' own results for real values."""
    return run_in_scope(function, is_active=False, log=None)
