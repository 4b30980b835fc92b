"""Reuses a plan in later epochs, for as long as planning again is certain to give the same one.

Planning takes 10 to 20 ms, which is a noticeable part of an epoch on a dataset like CIFAR-10.
"""

import inspect
import pickle
from typing import Any

import torch
from ffcv.transforms import ToDevice

from ffcv_bridge.adapters.registry import LIBRARIES
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.graph import Graph
from ffcv_bridge.plan.passes import Specs, make_plan
from ffcv_bridge.registration import EQUIVALENTS
from ffcv_bridge.runtime.streams import resolve_device

# The behaviour of these packages' objects follows from their pickled state. The user's own code
# may depend on anything.
_TRUSTED = LIBRARIES | {"builtins", "collections", "copyreg", "ffcv", "ffcv_bridge", "numpy"}
_TRUSTED |= {"PIL", "random"}
_MAX_SNAPSHOT_BYTES = 1 << 18


class PlanCache:
    """Remembers the last plan, if it calls no transform in Python."""

    _last: tuple[Context, bytes, Graph] | None = None

    def plan(self, specs: Specs, context: Context, recompile: bool) -> Graph:
        """With `recompile`, custom operations generate their code again."""
        snapshot = _take_snapshot(specs)
        if recompile:
            context.code.clear()
        elif self._last and self._last[0] is context and self._last[1] == snapshot:
            context.resources.buffers.start_epoch()
            return self._last[2]
        self._last = None
        graph = make_plan(specs, context)
        if snapshot and all(row.reason is None for step in graph.steps for row in step.rows):
            self._last = context, snapshot, graph
        return graph


def _take_snapshot(specs: Specs) -> bytes | None:
    """Return the state of all steps, or None if it is large or might not decide their behaviour."""
    file = _SmallFile()
    identities = [id(step) for spec in specs.values() for step in spec.transforms]
    try:
        _Pickler(file, protocol=5).dump((specs, identities, str(torch.get_default_dtype())))
    except Exception:  # An object's `__reduce__` may raise anything.
        return None
    return bytes(file)


class _SmallFile(bytearray):
    def write(self, content: Any) -> None:
        if len(self) + memoryview(content).nbytes > _MAX_SNAPSHOT_BYTES:
            raise pickle.PicklingError("The state is too large.")
        self.extend(memoryview(content).tobytes())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_code = inspect.isclass(value) or inspect.isroutine(value)
        package = str((value if is_code else type(value)).__module__).partition(".")[0]
        is_large = isinstance(value, torch.Tensor) and value.nbytes > _MAX_SNAPSHOT_BYTES
        if package not in _TRUSTED or type(value) in EQUIVALENTS or is_large:
            raise pickle.PicklingError("The state may not decide the behaviour.")
        if type(value) is ToDevice:  # "cuda" means the current GPU, which may have changed.
            return ToDevice, (resolve_device(value.device),)
        return NotImplemented
