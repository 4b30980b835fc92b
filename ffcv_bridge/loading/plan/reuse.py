"""Reuses a plan in later epochs. Planning takes 10 to 150 ms, which a short epoch would notice.

A plan is reused while the pipelines' pickled state is the same. That state decides what a library's
transform does, and pickling reaches all of it. The user's own code may depend on more, so for it no
result rests on the comparison. Such code is sent to the workers afresh, and is run on the probe
samples, whose results must be those that the plan was made for.
"""

import inspect
import pickle
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calling.contents import stays_in_main_process
from ffcv_bridge.adapters.registration import EQUIVALENTS
from ffcv_bridge.adapters.registry import LIBRARIES
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import name_operation
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.passes import Specs, make_plan
from ffcv_bridge.loading.runtime.streams import resolve_device
from ffcv_bridge.loading.runtime.tasks.picked import RunIfPicked
from ffcv_bridge.loading.runtime.tasks.python import CallInWorkers
from ffcv_bridge.loading.workers.pool import PickledChain

# The behaviour of these packages' objects follows from their pickled state.
_TRUSTED = LIBRARIES | {"builtins", "collections", "copyreg", "ffcv", "ffcv_bridge", "numpy"}
_TRUSTED |= {"PIL", "random"}
_MAX_BYTES = 1 << 18  # A pipeline with more state than this is planned anew at each epoch.


@dataclass(frozen=True)
class _Snapshot:
    state: bytes  # All that a deep copy would hold.
    identities: list[int]  # Of the user's objects and of shared memory, where equal is not enough.
    own_code: frozenset[object]  # The functions and classes whose behaviour may depend on more.


@dataclass(frozen=True)
class _Kept:
    context: Context
    snapshot: _Snapshot
    graph: Graph


class PlanCache:
    """Remembers the last plan, unless it calls a transform in the main process."""

    _last: _Kept | None = None

    def plan(self, specs: Specs, context: Context, recompile: bool) -> Graph:
        """With `recompile`, custom operations generate their code again."""
        identities = [id(step) for spec in specs.values() for step in spec.transforms]
        snapshot = _take_snapshot((specs, identities, str(torch.get_default_dtype())))
        last = self._last
        if recompile:
            context.code.clear()
        elif last and last.context is context and last.snapshot == snapshot:
            with context.resources.planning():
                if graph := _resend_calls(last.graph, context):
                    return graph
        self._last = None
        context.baselines.clear()
        graph = make_plan(specs, context)
        if snapshot and _can_reuse(graph, context, snapshot):
            self._last = _Kept(context, snapshot, graph)
        else:
            context.baselines.clear()
        return graph


def _find_calls(step: Step) -> CallInWorkers | None:
    task = step.action.task if isinstance(step.action, RunIfPicked) else step.action
    return task if isinstance(task, CallInWorkers) else None


def _can_reuse(graph: Graph, context: Context, snapshot: _Snapshot) -> bool:
    """Whether all of the user's own code is called in workers, and has a baseline."""
    called: list[object] = []
    others: list[object] = []
    for step in graph.steps:
        if (calls := _find_calls(step)) and calls.chain not in context.baselines:
            return False
        for row in step.rows:
            is_call = row.reason is not None and bool(step.inputs)  # A decoder has no inputs.
            if is_call and not calls:
                return False
            (called if is_call else others).append(row.entry.transform)
    if not snapshot.own_code:
        return True
    inside = _take_snapshot(called)
    outside = _take_snapshot(others)
    if inside is None or outside is None:
        return False
    return inside.own_code == snapshot.own_code and not outside.own_code


def _resend_calls(graph: Graph, context: Context) -> Graph | None:
    """Return the graph with its calls as they are now, or None if any behaves differently."""
    chains: dict[PickledChain, PickledChain] = {}
    for calls in filter(None, map(_find_calls, graph.steps)):
        if (chain := context.baselines[calls.chain].resend(context)) is None:
            return None
        chains[calls.chain] = chain

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        if (calls := _find_calls(step)) is None:
            return step.with_inputs(inputs)
        task = replace(calls, chain=chains[calls.chain])
        action = replace(step.action, task=task) if isinstance(step.action, RunIfPicked) else task
        return replace(step, inputs=inputs, action=action)

    return graph.rewrite(rule) if chains else graph


def _take_snapshot(value: object) -> _Snapshot | None:
    """Return None if the state is large, or cannot be pickled."""
    file = _SmallFile()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except Exception:  # An object's `__reduce__` may raise anything.
        return None
    return _Snapshot(bytes(file), pickler.identities, frozenset(pickler.own_code))


class _SmallFile(bytearray):
    def write(self, content: bytes) -> None:
        if len(self) + memoryview(content).nbytes > _MAX_BYTES:
            raise pickle.PicklingError("The state is too large.")
        self.extend(memoryview(content).tobytes())


class _Pickler(pickle.Pickler):
    def __init__(self, file: _SmallFile) -> None:
        super().__init__(file, protocol=5)
        self.identities: list[int] = []
        self.own_code: set[object] = set()

    def reducer_override(self, value: Any) -> Any:
        is_large = isinstance(value, torch.Tensor) and value.nbytes > _MAX_BYTES
        if is_large or type(value) in EQUIVALENTS or stays_in_main_process(value):
            raise pickle.PicklingError("The state may not decide the behaviour.")
        if name_operation(value) == "ToDevice":  # "cuda" is the current GPU, which may change.
            return type(value), (resolve_device(value.device),)
        if isinstance(value, torch.Tensor) and value.is_shared():
            self.identities.append(value.data_ptr())
        elif isinstance(value, np.ndarray) and value.base is not None:
            self.identities.append(value.ctypes.data)
        code = value if inspect.isclass(value) or inspect.isroutine(value) else type(value)
        is_local = "<" in getattr(code, "__qualname__", "")
        if is_local or str(code.__module__).partition(".")[0] not in _TRUSTED:
            self.own_code.add(code)
            self.identities += [] if inspect.isroutine(value) else [id(value)]
            if isinstance(value, type | FunctionType):  # Copies share these.
                return int, (id(value),)
        return NotImplemented
