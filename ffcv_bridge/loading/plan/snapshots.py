"""Takes snapshots of the state of pipelines, which tell whether a plan can be reused."""

import inspect
import pickle
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calling.contents import stays_in_main_process
from ffcv_bridge.adapters.registration import EQUIVALENTS
from ffcv_bridge.adapters.registry import LIBRARIES
from ffcv_bridge.loading.plan.entries import name_operation
from ffcv_bridge.loading.runtime.streams import resolve_device

# The behaviour of these packages' objects follows from their pickled state.
_TRUSTED = LIBRARIES | {"builtins", "collections", "copyreg", "ffcv", "ffcv_bridge", "numpy"}
_TRUSTED |= {"PIL", "random"}
_MAX_BYTES = 1 << 18  # A pipeline with more state than this is planned anew at each epoch.


@dataclass(frozen=True)
class Snapshot:
    state: bytes  # All that a deep copy would hold.
    identities: list[int]  # Of the user's objects and of shared memory, where equal is not enough.
    own_code: frozenset[object]  # The functions and classes whose behaviour may depend on more.


def take_snapshot(value: object) -> Snapshot | None:
    """Return None if the state is large, or cannot be pickled."""
    file = _SmallFile()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except Exception:  # An object's `__reduce__` may raise anything.
        return None
    return Snapshot(bytes(file), pickler.identities, frozenset(pickler.own_code))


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
