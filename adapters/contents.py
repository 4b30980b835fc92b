"""Looks inside a transform for what it holds: generators, other transforms, libraries."""

import functools
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.registry import LIBRARIES

_MOST_OBJECTS = 20_000  # A transform may well refer to the whole training program.
_PLAIN = (str, bytes, int, float, complex, type(None), np.ndarray, np.generic, torch.Tensor)
_NEVER_THE_USERS = LIBRARIES | {"ffcv", "ffcv_bridge", "numpy", "PIL"}


def is_users_module(name: str | None) -> bool:
    """Whether the module is part of the training program rather than an installed package."""
    if name is None or name not in sys.modules or name == "__main__":
        return True
    path = (
        vars(sys.modules[name]).get("__file__") if hasattr(sys.modules[name], "__dict__") else None
    )
    if not isinstance(path, str) or name.partition(".")[0] in _NEVER_THE_USERS:
        return False
    return path.endswith(".py") and not path.startswith(_list_install_folders())


@functools.cache
def _list_install_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()


def walk(root: Any) -> Iterator[Any]:
    """Yield `root` and what it refers to, nearest first, in the same order in any process.

    The user's functions and classes are followed into the globals that they name.
    """
    seen, waiting = {id(root)}, deque([root])
    kept = [root]  # So that no id is used twice.
    while waiting:
        current = waiting.popleft()
        yield current
        for member in _list_members(current):
            if len(seen) < _MOST_OBJECTS and id(member) not in seen and not _is(member, _PLAIN):
                seen.add(id(member))
                waiting.append(member)
                kept.append(member)


def _is(value: Any, classes: type | tuple[type, ...]) -> bool:
    """`isinstance` without asking the object, which wakes up lazy proxies."""
    return issubclass(type(value), classes)


def _list_members(value: Any) -> Iterable[Any]:
    if _is(value, dict):
        return list(dict.values(value))
    if _is(value, (list, tuple)):
        return value[:_MOST_OBJECTS]
    if _is(value, functools.partial):
        return value.func, value.args, value.keywords
    if _is(value, (types.MethodType, types.BuiltinMethodType)):
        return value.__self__, getattr(value, "__func__", None)
    if _is(value, types.FunctionType):
        return _list_function_members(value)
    if _is(value, types.ModuleType):
        return list(vars(value).values()) if is_users_module(value.__name__) else ()
    if _is(value, type):
        return (
            [*vars(value).values(), *value.__bases__] if is_users_module(value.__module__) else ()
        )
    try:
        return type(value), *object.__getattribute__(value, "__dict__").values()
    except AttributeError:
        return (type(value),)


def _list_function_members(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # An empty cell equals only another.
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__)
    if is_users_module(function.__module__):
        yield from map(function.__globals__.get, _list_names(function.__code__))


def _list_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _list_names(constant)
