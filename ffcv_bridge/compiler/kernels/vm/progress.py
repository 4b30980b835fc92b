"""Says on stderr that kernels are being compiled, as a long silence would look like a hang.

The workers and ranks of a machine speak with one voice: a file's date tells when one last spoke.
"""

import contextlib
import platform
import sys
import time

from ffcv_bridge.compiler.kernels.vm.cache import claim, find_cache_folder
from ffcv_bridge.utils.undoing import Undo

_SECONDS_BETWEEN_LINES = 2
_SECONDS_BETWEEN_RUNS = 60  # After a longer silence, a new process introduces itself again.


class CompileReport:
    """The report on one bout of compiling."""

    _last_time = 0.0  # When this process last spoke.

    def __init__(self) -> None:
        self._start = 0.0  # The time of the first update.
        self._has_counted = False

    def update(self, done: int, total: int) -> None:
        """Print a line if one is due. `total` may grow."""
        self._start = self._start or time.monotonic()
        name = f"progress-{platform.node()}"
        folder = find_cache_folder()
        with Undo() as undo, contextlib.suppress(OSError):
            if not claim(name, undo):
                return
            # The file alone will not do: it may be another user's, or dated by another clock.
            silence = abs(time.time() - CompileReport._last_time)
            if folder and (folder / name).exists():
                silence = min(silence, abs(time.time() - (folder / name).stat().st_mtime))
            if silence < _SECONDS_BETWEEN_LINES:
                return
            if silence < _SECONDS_BETWEEN_RUNS or CompileReport._last_time:
                self._has_counted = True
                _say(f"{done} of {total} kernels are compiled.")
            elif folder:
                _say(f"compiling kernels. Later runs will load them from {folder}.")
            else:
                _say("compiling kernels. To keep them, set NUMBA_CACHE_DIR to a writable folder.")
            CompileReport._last_time = time.time()
            if folder:
                (folder / name).touch()

    def finish(self) -> None:
        seconds = time.monotonic() - self._start
        if self._has_counted and seconds >= _SECONDS_BETWEEN_LINES:
            _say(f"compiling took {seconds:.0f} s.")


def _say(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # No stderr, or a closed one.
        sys.stderr.write(f"ffcv_bridge: {text}\n")
        sys.stderr.flush()
