"""Tells whether a library transform's settings are still those that it was described with."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.registry import ADAPTERS, find_adapter
from ffcv_bridge.tracing.mirrors import Watch

_MAX_ARRAY_BYTES = 1 << 12
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MODULE_STATE = frozenset(vars(torch.nn.Module())) - {"_modules", *_HOOKS}
_SETTING_CLASSES = frozenset(name for adapter in ADAPTERS for name in adapter.setting_classes)


class Settings:
    """The settings of `transforms`, and of the library transforms in them, at one moment."""

    def __init__(self, transforms: Sequence[Any], is_library: Callable[[Any], Any]) -> None:
        self._transforms, self._is_library = transforms, is_library
        self._first = self._read()
        self._are_changed = False

    def have_changed(self) -> bool:
        """Whether any value differs from the first. Assigning an equal value is no change."""
        if self._watch.has_changed() or (self._arrays and self._contents != self._read_arrays()):
            self._are_changed = self._read() != self._first
        return self._are_changed

    def accept_changes(self) -> None:
        if self.have_changed():
            self._first, self._are_changed = self._read(), False

    def _read(self) -> Any:
        self._containers: dict[int, Any] = {}
        self._arrays: list[np.ndarray] = []
        self._ignored: list[Any] = []
        frozen = [self._freeze(each, ()) for each in self._transforms]
        self._watch = Watch(list(self._containers.values()), self._ignored)
        self._contents = self._read_arrays()
        return frozen

    def _read_arrays(self) -> list[bytes]:
        return [each.tobytes() for each in self._arrays]

    def _freeze(self, value: Any, path: tuple[int, ...]) -> Any:
        """Return a copy that can be compared. Objects of other kinds are compared by identity."""
        if isinstance(value, int | float | str | Enum | np.generic) or value is None:
            return type(value), repr(value)
        if id(value) in path:
            return None
        path = *path, id(value)
        if type(value) is torch.Tensor and value.is_cpu and value.dtype == torch.float32:
            value = value.detach().numpy()
        if type(value) is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES:
            self._arrays.append(value)
            return value.shape, value.dtype, value.tobytes()
        if type(value) in (list, tuple):
            self._containers |= {id(value): value} if type(value) is list else {}
            return [self._freeze(each, path) for each in value]
        ignored: Any = ()
        if self._is_library(value) or type(value) is torch.nn.ModuleList:
            ignored, value = find_adapter(value).call_state, vars(value)
            # These are told by identity, and a number or None may be a setting's value too.
            held = map(value.get, ignored)
            self._ignored += [each for each in held if not isinstance(each, int | None)]
            ignored |= _MODULE_STATE
        elif type(value).__name__ in _SETTING_CLASSES:
            value = getattr(value, "__dict__", value)
        if type(value) in (dict, OrderedDict):
            self._containers[id(value)] = value
            return {key: self._freeze(it, path) for key, it in value.items() if key not in ignored}
        return _Identity(value)


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Identity and other.value is self.value
