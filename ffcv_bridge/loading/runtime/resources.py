"""The threads, buffers and worker processes that a loader keeps from one epoch to the next."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from ffcv_bridge.adapters.calling.torch_state import default_torch_state
from ffcv_bridge.compiler.kernels.vm.functions import keep_compiling
from ffcv_bridge.compiler.kernels.vm.numba_state import release_compiler_locks
from ffcv_bridge.loading.runtime.pinning import Uploads
from ffcv_bridge.loading.runtime.program_threads import ProgramThreads
from ffcv_bridge.loading.workers.arrays import ArrayStore
from ffcv_bridge.loading.workers.buffers import Buffers, SharedBuffers
from ffcv_bridge.loading.workers.pool import Workers
from ffcv_bridge.utils.threads import Threads
from ffcv_bridge.utils.undoing import Undo

_READERS = 12  # Threads that wait for the disk with `os_cache=False`, as in FFCV.


class _Closable(Protocol):
    def close(self) -> None: ...


class Resources:
    """Threads, buffers and worker processes. Each starts when first needed.

    They end on `close`, or else when this object is collected or Python exits.
    """

    def __init__(self, cores: int, batches_ahead: int, owner: int = 0) -> None:
        self.owner = owner  # The id of the loader.
        self._max_spare = 2 * (batches_ahead + 3)  # Two per batch, including the caller's.
        # Each thread runs kernels or waits for one worker, so together they keep `cores` busy.
        self.threads = ProgramThreads(cores)
        self.readers = Threads(_READERS)
        self.buffers = Buffers(self._max_spare)
        self.uploads = Uploads()
        self.arrays = ArrayStore()
        self._workers: Workers | None = None
        self._parts: list[_Closable] = [self.buffers, self.arrays, self.uploads, self.readers]
        self._parts.append(self.threads)
        self.process = os.getpid()  # A forked child inherits no threads or workers.
        self.finalizer = weakref.finalize(self, _close_parts, self._parts, self.process)

    def close(self) -> None:
        """If Ctrl-C interrupts this, the finalizer does the rest."""
        _close_parts(self._parts, self.process)
        self.finalizer.detach()

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Enter this while planning an epoch, which happens on the caller's thread."""
        with Undo() as undo, default_torch_state():
            undo.add(self._finish_plan)
            release_compiler_locks(undo)
            keep_compiling(undo)
            yield

    def _finish_plan(self) -> None:
        self.arrays.finish_plan()
        self.buffers.start_epoch()

    @property
    def workers(self) -> Workers:
        if self._workers is None:
            # From now on, every batch is allocated in shared memory, where workers can read it.
            shared = SharedBuffers(self._max_spare)
            workers = Workers(self.threads.count, shared, self.arrays)
            self._parts += [shared, workers]
            self.buffers.close()
            self.buffers = shared
            self._workers = workers
        return self._workers


def _close_parts(parts: list[_Closable], process: int) -> None:
    if os.getpid() == process:
        for part in parts[::-1]:
            part.close()
        parts.clear()
