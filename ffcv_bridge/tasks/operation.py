"""Runs any FFCV operation on whole batches, as FFCV would."""

import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.compiler import Compiler
from numba.core.errors import NumbaError

from ffcv_bridge.adapters.samples import name_dtype
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.errors import TransformError
from ffcv_bridge.locks import make_global_lock
from ffcv_bridge.plan.forms import Form
from ffcv_bridge.runtime.job import Job
from ffcv_bridge.runtime.keys import derive_step_keys
from ffcv_bridge.tasks.python import blame, describe_batch

# One of Numba's threading layers aborts the process when two threads use it at once.
_parallel_lock = make_global_lock()
_compiler_lock = make_global_lock()


@contextmanager
def generating_for(threads: int) -> Iterator[None]:
    """Have operations generate code for `threads` threads.

    `Compiler.set_num_threads` would also change torch's thread count for the whole process.
    """
    with _compiler_lock:
        previous, Compiler.num_threads = Compiler.num_threads, threads
        try:
            yield
        finally:
            Compiler.num_threads = previous


def allocate(job: Job, query: Any) -> Any:
    """Answer an operation's request for memory, for this batch alone."""
    if query is None:
        return None
    if not isinstance(query, AllocationQuery):
        return tuple(allocate(job, each) for each in query)
    shape = (len(job.indices), *map(int, query.shape))
    if isinstance(query.dtype, torch.dtype) and torch.device(query.device or "cpu").type != "cpu":
        return torch.empty(shape, dtype=query.dtype, device=query.device)
    return job.resources.buffers.take(shape, query.dtype)


class Code:
    """A function that an operation generated. If it is compiled, that happens at its first call."""

    def __init__(self, function: Any, compiles: bool, may_give_up: bool, threads: int) -> None:
        self.with_indices = getattr(function, "with_indices", False)
        self._plain = self._function = function
        self._may_give_up = may_give_up
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        if compiles and inspect.isfunction(function):
            self._function = Compiler.compile(function)

    def __call__(self, key: int, *arguments: Any) -> Any:
        options = getattr(self._function, "targetoptions", None)
        if options is None:
            return self._function(*arguments)
        is_parallel = bool(options.get("parallel"))
        try:
            with _parallel_lock if is_parallel else nullcontext():
                if is_parallel:
                    numba.set_num_threads(self._threads)
                _seed_this_thread(key >> 32)
                return self._function(*arguments)
        except NumbaError:
            if not self._may_give_up:
                raise
        self._function = self._plain
        return self._function(*arguments)


def _seed(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed + 1)


_seed_this_thread = numba.njit(_seed)  # Each thread has a generator of its own in compiled code.


@dataclass(frozen=True)
class SharedState:
    """One buffer for each batch, filled once, for all the places where an operation is used."""

    owner: int
    query: Any
    fill: Code


@dataclass(frozen=True)
class RunOperation:
    site: str
    salt: int
    code: Code
    query: Any
    shared: SharedState | None
    decodes: StoredField | None = None
    promised: Form | None = None  # What the operation was told to expect, if that was a guess.

    def run(self, job: Job, batch: Any = None) -> Any:
        if self.promised is not None:
            self._check(job, batch, self.promised)
        try:
            return self.code(self._derive_key(job, self.salt), *self._list_arguments(job, batch))
        except (Exception, SystemExit) as error:
            raise blame(self.site, error, describe_batch(job)) from error

    def _list_arguments(self, job: Job, batch: Any) -> list[Any]:
        arguments = [batch if self.decodes is None else job.indices, allocate(job, self.query)]
        if self.code.with_indices:
            arguments.append(job.indices)
        if self.decodes is not None and job.pages is not None:
            arguments += [self.decodes.metadata, job.pages.state]
        if (shared := self.shared) is not None:
            if shared.owner not in job.shared_states:
                state = job.shared_states[shared.owner] = allocate(job, shared.query)
                shared.fill(self._derive_key(job, self.salt ^ 1), state)
            arguments.append(job.shared_states[shared.owner])
        return arguments

    @staticmethod
    def _derive_key(job: Job, salt: int) -> int:
        return int(derive_step_keys(job.keys[:1], salt)[0])

    def _check(self, job: Job, batch: Any, promised: Form) -> None:
        """Compiled code does not check bounds, so it must get the size that it made room for."""
        found = name_dtype(batch.dtype), tuple(batch.shape[1:])
        if found != (name_dtype(promised.dtype), promised.shape):
            raise TransformError(
                f"{self.site} was set up for {name_dtype(promised.dtype)} of shape "
                f"{promised.shape}, but {describe_batch(job)} holds {found[0]} of shape "
                f"{found[1]}. Add a Resize or a crop to a fixed size before it."
            )
