"""What a loader keeps from one epoch to the next."""

import os
import weakref
from typing import Any

from ffcv_bridge.runtime.buffers import Buffers, SharedBuffers
from ffcv_bridge.runtime.threads import Threads
from ffcv_bridge.runtime.workers import Workers


class Resources:
    """Threads, buffers and worker processes. Each starts when first needed.

    They end on `close`, or else when this object is collected or Python exits.
    """

    def __init__(self, cores: int, batches_ahead: int) -> None:
        self._most_spare = 2 * (batches_ahead + 3)  # Two for each batch, the caller's too.
        # Each either runs kernels or waits for one worker, so together they keep `cores` busy.
        self.threads = Threads(cores)
        self.buffers = Buffers(self._most_spare)
        self._workers: Workers | None = None
        self._parts: list[Any] = [self.buffers, self.threads]
        self.process = os.getpid()  # A forked child has none of its threads or workers.
        self.close = weakref.finalize(self, _close_parts, self._parts, self.process)

    @property
    def workers(self) -> Workers:
        if self._workers is None:
            # From now on every batch is made where workers can read it.
            self.buffers.close()
            self.buffers = SharedBuffers(self._most_spare)
            self._workers = Workers(self.threads.count, self.buffers)
            self._parts += [self.buffers, self._workers]
        return self._workers


def _close_parts(parts: list[Any], process: int) -> None:
    while parts and os.getpid() == process:
        parts.pop().close()
