"""Keeps Numba's process-wide state from hanging a program that forks or is interrupted."""

import atexit
import ctypes
import sys
from typing import cast

from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

from ffcv_bridge.utils.locks import hold_across_forks
from ffcv_bridge.utils.undoing import ReentrantLock, Undo

# The compiler takes LLVM's lock inside its own. So does any thread that frees compiled code.
_LOCKS = cast(ReentrantLock, ffi.lib._lock._lock), global_compiler_lock._lock


def release_compiler_locks(undo: Undo) -> None:
    """Numba takes and releases its locks in Python code, where Ctrl-C can leave them held."""
    for lock in _LOCKS:
        undo.release_leaked(lock)


def _keep_tbb_loaded() -> None:
    """Leak Numba's TBB module, whose destructor waits for a task that it queued at its start.

    Importing FFCV starts it. On one core no thread runs that task, and a fork then loses it.
    """
    if (module := sys.modules.get("numba.np.ufunc.tbbpool")) is not None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))


# A loader's threads compile while the program goes on, and a `DataLoader` may fork at that time.
for _lock in _LOCKS:
    hold_across_forks(_lock)
atexit.register(_keep_tbb_loaded)
