"""Pickles transforms for worker processes, and results and exceptions for the way back."""

import io
import pickle
import sys
import threading
import traceback
from typing import Any

import cloudpickle
import torch

from ffcv_bridge.adapters.contents import is_users_module, walk
from ffcv_bridge.adapters.registry import LIBRARIES

_UNPICKLABLE = (torch.uint16, torch.uint32, torch.uint64)  # torch cannot load such tensors again.
_registry_lock = threading.Lock()


def list_modules(value: Any) -> set[str]:
    """Return the modules of all that `value` holds."""
    names = set()
    for each in walk(value):
        is_module = issubclass(type(each), type(sys))
        is_code = issubclass(type(each), type | type(walk))
        name = each.__name__ if is_module else each.__module__ if is_code else None
        if isinstance(name, str) and name in sys.modules:
            names.add(name)
    return names


def list_libraries(modules: set[str]) -> list[str]:
    """Return those that are worth importing, and safe to import, before workers are forked."""
    return sorted(name for name in modules if name.partition(".")[0] in LIBRARIES)


def pack(value: Any, modules: set[str]) -> bytes:
    """Pickle `value`, with the code and the current globals of the user's among `modules`.

    Importing them again in the worker would lose whatever the program has set in them since.
    """
    with _registry_lock:
        added = set(filter(is_users_module, modules)) - cloudpickle.list_registry_pickle_by_value()
        for name in added:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            return cloudpickle.dumps(value)
        finally:
            for name in added:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


class _ReplyPickler(pickle.Pickler):
    """Names the user's classes. cloudpickle would overwrite them with the worker's copies."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and is_users_module(value.__module__):
            return _find_class, (value.__module__, value.__name__)
        if type(value) is torch.Tensor and value.is_cpu and value.dtype in _UNPICKLABLE:
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _find_class(module: str, name: str) -> type:
    if isinstance(found := getattr(sys.modules.get(module), name, None), type):
        return found
    classes: list[type] = [object]
    while classes:  # It was defined inside a function. The newest of that name comes first.
        candidate = classes.pop()
        if (candidate.__module__, candidate.__name__) == (module, name):
            return candidate
        classes += type.__subclasses__(candidate)
    raise pickle.UnpicklingError(f"class {module}.{name} exists only in the worker process")


def pack_reply(value: Any) -> bytes:
    file = io.BytesIO()
    _ReplyPickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class WorkerTraceback(Exception):
    """The cause of an exception from a worker process. It shows where that was raised."""


class PackedException:
    """An exception on its way out of a worker. Its text arrives even where the object cannot."""

    def __init__(self, error: BaseException) -> None:
        self._summary = f"{type(error).__name__}: {error}"
        self._traceback = "".join(traceback.format_exception(error))
        self._pickles = []
        # Many exceptions cannot be made again from their `args`, so the second way skips __init__.
        for form in (error, (type(error), error.args, vars(error))):
            try:
                self._pickles.append(pack_reply(form))
            except Exception:
                continue

    def unpack(self) -> BaseException:
        error = self._rebuild()
        error.__cause__ = WorkerTraceback(f"\n{self._traceback}")
        return error

    def _rebuild(self) -> BaseException:
        for data in self._pickles:
            try:
                error = pickle.loads(data)
                if isinstance(error, tuple):
                    cls, arguments, attributes = error
                    error = cls.__new__(cls)
                    error.args, error.__dict__ = arguments, attributes
                if f"{type(error).__name__}: {error}" == self._summary:
                    return error
            except Exception:
                continue
        return RuntimeError(self._summary)
