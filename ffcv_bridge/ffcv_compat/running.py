"""Runs any FFCV operation on whole batches, as FFCV would."""

import inspect
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import numba
import numpy as np
import torch
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.compiler import Compiler
from ffcv.pipeline.state import State
from numba.core.errors import NumbaError

from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.compiler.ir.samples import name_dtype
from ffcv_bridge.compiler.ir.spec import CPU, Array, SampleSpec, Tensor
from ffcv_bridge.ffcv_compat.reading import Manager
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.tasks.base import Task, describe_batch, make_step_error
from ffcv_bridge.loading.sampling.keys import derive_step_keys
from ffcv_bridge.utils.errors import TransformError
from ffcv_bridge.utils.locks import GlobalLock, hold_across_forks, make_global_lock
from ffcv_bridge.utils.undoing import Undo

# One of Numba's threading layers aborts the process when two threads use it at once.
_parallel_lock = cast(GlobalLock, threading.RLock())
hold_across_forks(_parallel_lock)  # A fork stops that layer's threads, which must be idle.
_compiler_lock = make_global_lock()


@contextmanager
def generating_for(threads: int) -> Iterator[None]:
    """Have operations generate code for `threads` threads.

    `Compiler.set_num_threads` would also change torch's thread count for the whole process.
    """
    with Undo() as undo:
        undo.hold(_compiler_lock)
        undo.set(Compiler, "num_threads", threads)
        yield


def to_state(spec: SampleSpec) -> State:
    """Convert a sample spec to FFCV's `State`."""
    jit_mode = spec.kind == "numpy" and spec.maker == "jit_operation"
    return State(jit_mode, spec.device, spec.shape, spec.dtype)


def apply_state(before: SampleSpec, state: State) -> SampleSpec:
    """Return the sample spec after an operation that has declared `state`."""
    device = torch.device(state.device)
    stays_tensor = before.kind == "tensor" and not state.jit_mode
    is_tensor = isinstance(state.dtype, torch.dtype) or device != CPU or stays_tensor
    after = before.take_type(Tensor(device) if is_tensor else Array(), state.dtype)
    after = replace(after, maker="jit_operation" if state.jit_mode else "python_operation")
    if name_dtype(after.dtype) != "int16":
        after = replace(after, encoding="plain")
    return after.take_shape(tuple(map(int, state.shape))).update_output(before)


def allocate(batch: InFlightBatch, query: Any) -> Any:
    """Allocate the memory that an operation requested, for this batch alone."""
    if query is None:
        return None
    if not isinstance(query, AllocationQuery):
        return tuple(allocate(batch, part) for part in query)
    shape = (len(batch.indices), *map(int, query.shape))
    if isinstance(query.dtype, torch.dtype) and torch.device(query.device or "cpu").type != "cpu":
        return torch.empty(shape, dtype=query.dtype, device=query.device)
    return batch.resources.buffers.take(shape, query.dtype)


class Code:
    """A function that an operation generated. Any compilation happens at its first call."""

    def __init__(
        self, function: Callable[..., object], compiles: bool, may_fall_back: bool, threads: int
    ) -> None:
        self.with_indices = getattr(function, "with_indices", False)
        self._plain = self._function = function
        self._may_fall_back = may_fall_back
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        if compiles and inspect.isfunction(function):
            self._function = Compiler.compile(function)

    def __call__(self, key: int, *arguments: object) -> object:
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
            if not self._may_fall_back:
                raise
        self._function = self._plain
        return self._function(*arguments)


def _seed(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed + 1)


_seed_this_thread = numba.njit(_seed)  # In compiled code, each thread has its own generator.


@dataclass(frozen=True)
class SharedState:
    """One buffer per batch, filled once and shared by all the steps that use an operation."""

    owner: int
    query: Any
    fill: Code


@dataclass(frozen=True)
class RunOperation(Task):
    site: str
    salt: int
    code: Code
    query: Any
    shared: SharedState | None
    decodes: StoredField | None = None
    manager: Manager | None = None  # Set with `decodes`.
    expected: SampleSpec | None = None  # The input declared to the operation, if only probed.

    def run(self, batch: InFlightBatch, value: object = None) -> Any:
        if self.expected is not None:
            self._check(batch, value, self.expected)
        try:
            arguments = self._list_arguments(batch, value)
            return self.code(self._derive_key(batch, self.salt), *arguments)
        except (Exception, SystemExit) as error:
            raise make_step_error(self.site, error, describe_batch(batch)) from error

    def _list_arguments(self, batch: InFlightBatch, value: object) -> list[Any]:
        arguments = [value if self.decodes is None else batch.indices, allocate(batch, self.query)]
        if self.code.with_indices:
            arguments.append(batch.indices)
        if self.decodes is not None and self.manager is not None and batch.pages is not None:
            state = batch.pages.make_state(self.manager.ptrs, self.manager.sizes)
            arguments += [self.decodes.metadata, state]
        if (shared := self.shared) is not None:
            if shared.owner not in batch.shared_states:
                state = batch.shared_states[shared.owner] = allocate(batch, shared.query)
                shared.fill(self._derive_key(batch, self.salt ^ 1), state)
            arguments.append(batch.shared_states[shared.owner])
        return arguments

    @staticmethod
    def _derive_key(batch: InFlightBatch, salt: int) -> int:
        return int(derive_step_keys(batch.keys[:1], salt)[0])

    def _check(self, batch: InFlightBatch, value: Any, expected: SampleSpec) -> None:
        """Check the input against the declared size, as compiled code does not check bounds."""
        found = name_dtype(value.dtype), tuple(value.shape[1:])
        if found != (name_dtype(expected.dtype), expected.shape):
            raise TransformError(
                f"{self.site} was set up for {name_dtype(expected.dtype)} of shape "
                f"{expected.shape}, but {describe_batch(batch)} holds {found[0]} of shape "
                f"{found[1]}.",
                remedy="Add a Resize or a crop to a fixed size before it.",
            )
