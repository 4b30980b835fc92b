"""Pickles transforms to send to workers, and the results and exceptions that they return."""

import contextlib
import io
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch

from ffcv_bridge.adapters.calling.contents import (
    has_trainer,
    is_users_module,
    stays_in_main_process,
)
from ffcv_bridge.adapters.registry import LIBRARIES
from ffcv_bridge.loading.workers import arrays
from ffcv_bridge.utils.locks import make_global_lock
from ffcv_bridge.utils.undoing import Undo

_UNPICKLABLE = (torch.uint16, torch.uint32, torch.uint64)  # torch cannot load such tensors again.
_registry_lock = make_global_lock()


def list_modules(contents: Sequence[Any]) -> set[str]:
    """Return the names of the modules in `contents`, and of its classes' and functions' modules."""
    names = set()
    for value in contents:
        is_module = issubclass(type(value), type(sys))
        is_code = issubclass(type(value), type | FunctionType)
        name = value.__name__ if is_module else value.__module__ if is_code else None
        if isinstance(name, str) and name in sys.modules:
            names.add(name)
    return names


def list_libraries(modules: set[str]) -> list[str]:
    """Return the modules that are safe and useful to import before workers are forked."""
    return sorted(name for name in modules if name.partition(".")[0] in LIBRARIES)


@dataclass(frozen=True)
class Pickled:
    """A pickle, with the file regions and main-process objects that it refers to by index."""

    data: bytes
    regions: list[arrays.Region]
    main_objects: list[object]
    shared: list[object]  # Arrays in shared memory, kept alive while workers may map them.


def pack(value: object, modules: set[str], store: arrays.ArrayStore, maps_large: bool) -> Pickled:
    """Pickle `value`. The user's modules among `modules` go by value, with their current globals.

    Importing them again in the worker would lose whatever the program has set in them since.
    """
    with Undo() as undo:
        undo.hold(_registry_lock)
        added = set(filter(is_users_module, modules)) - cloudpickle.list_registry_pickle_by_value()
        for name in added:
            undo.add(_unregister, name)
            cloudpickle.register_pickle_by_value(sys.modules[name])
        (pickler := _TransformPickler(file := io.BytesIO(), store, maps_large)).dump(value)
        return Pickled(file.getvalue(), pickler.regions, pickler.main_objects, pickler.shared)


def _unregister(name: str) -> None:
    if name in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.unregister_pickle_by_value(sys.modules[name])


def unpack(data: bytes, memories: Sequence[np.ndarray], make_proxy: Callable[[int], object]) -> Any:
    """Undo `pack`, given the mapped regions and a factory of proxies for main-process objects."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            found = super().find_class(module, name)
            if found is _RegionNumber:
                return memories.__getitem__
            return make_proxy if found is _MainObjectNumber else found

    return Unpickler(io.BytesIO(data)).load()


class _RegionNumber(int):
    def __reduce__(self) -> tuple[object, ...]:
        return _RegionNumber, (int(self),)


class _MainObjectNumber(int):
    pass


class _TransformPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, store: arrays.ArrayStore, maps_large: bool) -> None:
        super().__init__(file)
        self._store = store
        self._maps_large = maps_large
        self.regions: list[arrays.Region] = []
        self.main_objects: list[object] = []
        self.shared: list[object] = []

    def reducer_override(self, value: Any) -> object:
        if arrays.has_flat_memory(value):
            span = arrays.Span.of_array(value)
            if (number := self._number(span, value.nbytes)) is not None:
                return arrays.view_as_array, (number, *arrays.describe_array(value, span))
        elif type(value) in (torch.TypedStorage, torch.UntypedStorage):
            return self._reduce_storage(value)
        elif stays_in_main_process(value):
            self.main_objects.append(value)
            return _MainObjectNumber, (len(self.main_objects) - 1,)
        elif has_trainer(value):
            return object.__new__, (type(value),), vars(value)
        reduced = super().reducer_override(value)
        return reduced if reduced is NotImplemented else _keep_slots(value, reduced)

    def _reduce_storage(self, value: Any) -> object:
        is_typed = type(value) is torch.TypedStorage
        storage = value._untyped_storage if is_typed else value
        if storage.device.type == "cpu" and storage.nbytes():
            number = self._number(arrays.Span.of_storage(storage), storage.nbytes())
            if number is not None:
                return _rebuild_storage, (number, value.dtype if is_typed else None)
        return NotImplemented

    def _number(self, span: arrays.Span, useful_bytes: int) -> _RegionNumber | None:
        if (region := self._store.locate(span, useful_bytes * self._maps_large)) is None:
            return None
        self.regions.append(region)
        self.shared += [span.owner] if region.shares_writes else []
        return _RegionNumber(len(self.regions) - 1)


def _keep_slots(value: object, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle's copy of a class has no slots, so the original could not load its instances."""
    if isinstance(value, type) and "__slots__" in vars(value) and not issubclass(value, Enum):
        _, _, _, namespace, *_ = reduced[1]
        namespace["__slots__"] = vars(value)["__slots__"]
    return reduced


def _rebuild_storage(memory: np.ndarray, dtype: torch.dtype | None) -> object:
    storage = arrays.view_as_storage(memory)
    if dtype is None:
        return storage
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class _ReplyPickler(pickle.Pickler):
    """Pickles user classes by name. cloudpickle would overwrite them with the worker's copies."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type) and is_users_module(value.__module__):
            return _find_class, (value.__module__, value.__name__)
        if type(value) is torch.Tensor and value.is_cpu and value.dtype in _UNPICKLABLE:
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _find_class(module: str, name: str) -> type:
    if isinstance(found := getattr(sys.modules.get(module), name, None), type):
        return found
    classes: list[type] = [object]
    while classes:  # The class was defined inside a function. Find the newest of that name.
        candidate = classes.pop()
        if (candidate.__module__, candidate.__name__) == (module, name):
            return candidate
        classes += type.__subclasses__(candidate)
    raise pickle.UnpicklingError(f"class {module}.{name} exists only in the worker process")


def pack_reply(value: object) -> bytes:
    file = io.BytesIO()
    _ReplyPickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class WorkerTraceback(Exception):
    """The `__cause__` of an exception from a worker process. It holds the worker's traceback."""


class PackedException:
    """Unpickles as `error`, with its traceback as the cause, or at worst as its text."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[object, ...]:
        error = self._error
        pickles = []
        # Many exceptions cannot be rebuilt from their `args`, so the second variant skips __init__.
        for variant in (error, (type(error), error.args, vars(error))):
            with contextlib.suppress(Exception):
                pickles.append(pack_reply(variant))
        trace = "".join(traceback.format_exception(error))
        return _unpack_exception, (pickles, _summarise(error), trace)


def _summarise(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _unpack_exception(pickles: list[bytes], summary: str, trace: str) -> BaseException:
    error: BaseException = RuntimeError(summary)
    for data in pickles:
        with contextlib.suppress(Exception):
            if _summarise(candidate := _load_exception(data)) == summary:
                error = candidate
                break
    error.__cause__ = WorkerTraceback(f"\n{trace}")
    return error


def _load_exception(data: bytes) -> BaseException:
    if not isinstance(loaded := pickle.loads(data), tuple):
        return loaded
    cls, arguments, attributes = loaded
    error = cls.__new__(cls)
    error.args = arguments
    error.__dict__ = attributes
    return error
