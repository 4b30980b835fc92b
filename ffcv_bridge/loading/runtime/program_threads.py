"""The loader's thread pool, whose threads go from one batch's kernels to the next without the GIL.

Only the thread that ends a batch returns to Python. Otherwise the time under the GIL would grow
with the number of threads, and limit how many of them can be kept busy.
"""

import sys
from functools import partial

import numpy as np

from ffcv_bridge.compiler.ir.samples import find_address
from ffcv_bridge.compiler.kernels.vm.machine import Program
from ffcv_bridge.compiler.kernels.vm.scratch import find_scratch, trim_scratch
from ffcv_bridge.loading.runtime.row_queue import NEEDS_TRIMMING, NO_JOB, OUTRANKED, RowQueue
from ffcv_bridge.utils.futures import Future, Stop
from ffcv_bridge.utils.threads import Threads

# For fewer bytes, waking a thread or claiming a part takes too long for the work that it brings.
_BYTES_PER_THREAD = 1 << 20
_BYTES_PER_PART = 1 << 18
_PARTS_PER_THREAD = 2  # A thread that ends early goes on to the next batch, so few are needed.


class ProgramThreads(Threads):
    """Programs and calls share one order of priority."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._rows: RowQueue | None = None
        self._jobs: dict[int, tuple[Future[None], object]] = {}  # With what each must keep alive.

    def submit_program(
        self,
        priority: int,
        program: Program,
        frames: np.ndarray,
        size: int,
        stop: Stop,
        kept: object,
    ) -> Future[None]:
        """Queue a run that reads and writes `size` bytes. `kept` stays alive until it has ended."""
        rows = self._rows or RowQueue()
        kept = (program, frames, stop, kept)
        parts = min(2 + size // _BYTES_PER_PART, _PARTS_PER_THREAD * self.count, len(frames))
        call = *program.locate(), find_address(frames), len(frames)
        future: Future[None] = Future()
        with self._lock:
            self._start()
            self._rows = rows = self._rows or rows
            self._notice_change()
            if not parts or (job := rows.find_free_job()) == NO_JOB:
                shares = np.array_split(frames, max(min(parts, self.count), 1))
                runs = [partial(_run, program, share, stop, kept) for share in shares]
                return self.submit(priority, *runs)
            self._jobs[job] = future, kept
            rows.post(job, priority, parts, stop.address, *call)
        self._wake(min(2 + size // _BYTES_PER_THREAD, parts))
        return future

    def _notice_change(self) -> None:
        if self._rows is not None:
            first = self._work[0][0] if self._work else sys.maxsize
            self._rows.set_limit(-sys.maxsize if self._is_closed else first)

    def _serve_one(self) -> None:
        if self._rows is None or not self._jobs:
            super()._serve_one()
            return
        job = self._rows.serve(find_scratch())
        trim_scratch()
        if job == NO_JOB:
            super()._serve_one()
        elif job == OUTRANKED:
            self._run_first_call()
        elif job != NEEDS_TRIMMING:
            with self._lock:
                future, _ = self._jobs.pop(job)
                self._rows.release(job)
            future.run(0, lambda: None)


def _run(program: Program, frames: np.ndarray, stop: Stop, kept: object) -> None:
    if not stop.is_set():
        program.run(frames)
