"""A priority queue of rows, from which threads take work without the GIL.

The queue is a table of jobs. A job is a program and its frames, cut into parts. The table is never
freed or moved, and a job's row is reused only once all its parts have ended. So a thread may look
at any row at any time, and may trust a row once it has claimed one of its parts.
"""

import sys
from collections.abc import Sequence
from functools import partial

import numba
import numpy as np
from llvmlite import ir

from ffcv_bridge.compiler.kernels.vm.frame import FRAME
from ffcv_bridge.compiler.kernels.vm.intrinsics import call, intrinsic, pointer
from ffcv_bridge.compiler.kernels.vm.jit import find_function, helper

CAPACITY = 16
NO_JOB = -1
OUTRANKED = -2
NEEDS_TRIMMING = -3

# The words of a job. One more word after the jobs holds the limit: see `RowQueue.set_limit`.
_UNCLAIMED, _UNFINISHED, _IS_TAKEN, _PRIORITY, _PARTS, _STOP_FLAG = range(6)
_INTERPRETER, _INSTRUCTIONS, _LENGTH, _FRAMES, _COUNT = range(6, 11)
_WORDS = 16
_FRAME_BYTES = FRAME.itemsize
_LIMIT = CAPACITY * _WORDS


class RowQueue:
    """Any thread may call `serve`. The other methods need a lock."""

    def __init__(self) -> None:
        self._words = np.zeros(_LIMIT + 1, np.int64)
        self._address = self._words.ctypes.data
        self._view = self._words.data
        self._post = _POST.ctypes
        self._serve = _SERVE.ctypes

    def find_free_job(self) -> int:
        return next(
            (slot for slot in range(CAPACITY) if not self._view[slot * _WORDS + _IS_TAKEN]), NO_JOB
        )

    def post(self, job: int, priority: int, parts: int, stop_flag: int, *call: int) -> None:
        """Start a job. Its parts are skipped once the int64 at the address `stop_flag` is set.

        `call` is the interpreter's address, and its arguments without the scratch table. The job
        is taken in the last step only, so Ctrl-C cannot leave it half posted.
        """
        start = job * _WORDS
        self._words[start + _PRIORITY : start + _COUNT + 1] = priority, parts, stop_flag, *call
        self._post(self._address + 8 * start, parts)

    def release(self, job: int) -> None:
        self._view[job * _WORDS + _IS_TAKEN] = 0

    def set_limit(self, priority: int) -> None:
        """Make `serve` leave jobs of this priority and later ones, as other work goes first."""
        self._view[_LIMIT] = priority

    def serve(self, scratch: int) -> int:
        """Run parts. Returns a job whose last part has ended here, or `NO_JOB` if none is left.

        It also returns `OUTRANKED` at the limit, and `NEEDS_TRIMMING` between two jobs if the
        scratch table has grown too large.
        """
        return self._serve(self._address, scratch)


def _generate_atomic(
    operation: str,
    context: object,
    builder: ir.IRBuilder,
    _: object,
    arguments: Sequence[ir.NamedValue],
) -> ir.Value:
    word = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
    return builder.atomic_rmw(operation, word, arguments[1], "seq_cst")


@intrinsic
def fetch_add(typing_context: object, address: object, value: object) -> object:
    """Add to an int64 atomically, and return its earlier value."""
    return numba.int64(numba.int64, numba.int64), partial(_generate_atomic, "add")


@intrinsic
def _exchange(typing_context: object, address: object, value: object) -> object:
    return numba.int64(numba.int64, numba.int64), partial(_generate_atomic, "xchg")


def _post(job: int, parts: int) -> int:
    words = pointer(job, np.int64)
    words[_IS_TAKEN] = 1
    words[_UNFINISHED] = parts
    return _exchange(job + 8 * _UNCLAIMED, parts)


def _serve(table: int, scratch: int) -> int:
    last = NO_JOB
    needs_trimming = False
    while True:
        job = _choose_job(table)
        if job < 0:
            return job
        if needs_trimming and job != last:
            return NEEDS_TRIMMING
        last = job
        address = table + 8 * _WORDS * job
        unclaimed = fetch_add(address + 8 * _UNCLAIMED, -1)
        if unclaimed > 0:
            needs_trimming = _run_part(address, unclaimed, scratch)
            if fetch_add(address + 8 * _UNFINISHED, -1) == 1:
                return job


@helper
def _choose_job(table: int) -> int:
    words = pointer(table, np.int64)
    best = NO_JOB
    priority = sys.maxsize
    for job in range(CAPACITY):
        start = job * _WORDS
        if words[start + _UNCLAIMED] > 0 and words[start + _PRIORITY] < priority:
            best = job
            priority = words[start + _PRIORITY]
    return OUTRANKED if best != NO_JOB and priority >= words[_LIMIT] else best


@helper
def _run_part(address: int, unclaimed: int, scratch: int) -> bool:
    """Returns whether the scratch table needs trimming."""
    job = pointer(address, np.int64)
    if pointer(job[_STOP_FLAG], np.int64)[0]:
        return False
    part = job[_PARTS] - unclaimed
    parts = job[_PARTS]
    count = job[_COUNT]
    start = count * part // parts
    stop = count * (part + 1) // parts
    frames = job[_FRAMES] + start * _FRAME_BYTES
    arguments = job[_INSTRUCTIONS], job[_LENGTH], frames, stop - start, scratch
    return call(job[_INTERPRETER], arguments) != 0


# Requested now, so that they are compiled beside the first program's kernels.
_POST = find_function(_post)
_SERVE = find_function(_serve)
