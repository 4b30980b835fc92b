"""A hook on `torch.compile`, which cannot take lazy tensors."""

from types import ModuleType
from typing import Any

from ffcv_bridge.lazy.hooks.patching import Library, hook
from ffcv_bridge.lazy.tensor import LazyTensor


def _read_value(library: Library, builder: object, value: Any) -> object:
    """Later tensors are real from the start, as each lazy one would cause a new compilation."""
    if issubclass(type(value), LazyTensor):
        LazyTensor.is_allowed = False
        value._materialize("torch.compile")
    return library(builder, value)


def _install(module: ModuleType) -> None:
    hook(module.VariableBuilder, "__call__", _read_value)


INSTALLERS = {"torch._dynamo.variables.builder": _install}
