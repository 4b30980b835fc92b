"""Fork-safe locks."""

import os
import threading
from typing import Any


def make_global_lock() -> Any:
    """Return a reentrant lock that is reset in a forked child, where its holder does not exist."""
    lock: Any = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # As `logging` does for its locks.
    return lock
