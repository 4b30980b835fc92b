"""Looks inside a transform for what it holds: generators, other transforms, arrays, libraries."""

import functools
import gc
import random
import site
import sys
import sysconfig
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Set
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from ffcv_bridge.adapters.registry import LIBRARIES

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
LARGE_BYTES = 1 << 16  # An array of this size is not copied with its transform.

_PLAIN = (str, bytes, int, float, complex, type(None), np.generic, types.CodeType)
_CALL_STACK = (types.FrameType, types.TracebackType)
_CONTAINERS = frozenset({dict, list, tuple})
_OFTEN_EMPTY = _CONTAINERS | {OrderedDict, set}  # A module has a dozen, for its hooks.
_LONG, _DEEPEST_DATA, _MOST_DATA = 256, 6, 1 << 26  # See `_is_bulk_data`.
_NEVER_THE_USERS = LIBRARIES | {"ffcv", "ffcv_bridge", "numpy", "PIL"}
# By package and name. These own threads and files, and lead to the whole training program.
_RESIDENTS = {
    ("ffcv", "Loader"),
    ("ffcv_bridge", "LoaderIterator"),
    ("lightning", "Trainer"),
    ("pytorch_lightning", "Trainer"),
}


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


def is_resident(value: Any) -> bool:
    """Whether it is never searched, copied or sent to a worker, as a loader is not."""
    cls: Any = type(value)
    return _is_resident_class(cls)


@functools.lru_cache(maxsize=256)
def _is_resident_class(cls: type) -> bool:
    names = ((str(each.__module__).partition(".")[0], each.__name__) for each in cls.__mro__)
    return not _RESIDENTS.isdisjoint(names)


def has_trainer(value: Any) -> bool:
    """A Lightning module drops its trainer when it is copied, and its `current_epoch` becomes 0."""
    return has_type(value, torch.nn.Module) and is_resident(vars(value).get("_trainer"))


def has_type(value: Any, classes: type | tuple[type, ...]) -> bool:
    """`isinstance` without asking the object, which wakes up lazy proxies."""
    return issubclass(type(value), classes)


class Found(NamedTuple):
    """An object, and how the search came to it."""

    value: Any
    holder: "Found | None"

    @property
    def path(self) -> tuple[Any, ...]:
        """The attribute names, text keys and list positions that lead to it."""
        if self.holder is None:
            return ()
        members = self.holder.value
        if has_type(members, (list, tuple)):
            pairs: Iterable[tuple[Any, Any]] = enumerate(members)
        else:
            named = members if has_type(members, dict) else _find_attributes(members)
            pairs = (pair for pair in dict.items(named) if isinstance(pair[0], str))
        return *self.holder.path, next((key for key, it in pairs if it is self.value), None)


def walk(root: Any) -> Iterator[Any]:
    """Yield `root` and all that it refers to, apart from numbers, text and plain containers."""
    return (found.value for found in search(root))


def search(root: Any, most: float = float("inf")) -> Iterator[Found]:
    """Yield what `walk` does, in the same order in any process.

    The user's functions and classes are followed into the globals that they name. With `most`, it
    passes over longer containers, and stops once it has met so many objects.

    A generator's seed follows from its place in this order, so the order must never change. It is
    breadth first, and what only the garbage collector can list comes last.
    """
    seen = {id(root): root}  # Keeps them alive, so that no id is used twice.
    waiting, opaque = deque([Found(root, None)]), deque[Found]()
    plain_types = dict.fromkeys(_PLAIN, True)
    while (waiting or opaque) and len(seen) <= most:
        if not waiting:
            members = _list_hidden_members((found := opaque.popleft()).value)
        elif type((found := waiting.popleft()).value) in _CONTAINERS:
            is_passed_over = len(found.value) > most or _is_bulk_data(found.value)
            members = () if is_passed_over else _list_members(found.value)
        else:
            yield found
            if is_resident(found.value):
                continue
            members = _list_members(found.value)
            opaque.append(found)
        for member in members if len(members) <= most else ():
            if (kind := type(member)) in _OFTEN_EMPTY and not member:
                continue
            if kind not in plain_types:
                plain_types[kind] = issubclass(kind, _PLAIN + _CALL_STACK)
            if not plain_types[kind] and id(member) not in seen:
                seen[id(member)] = member
                waiting.append(Found(member, found))
    yield from (found for found in waiting if type(found.value) not in _CONTAINERS)


def _is_bulk_data(container: Any) -> bool:
    """Whether it is long and holds only numbers and text, as annotations do.

    Each level is checked at once, which is far quicker than a search.
    """
    level = [container] if len(container) >= _LONG else []
    for _ in range(_DEEPEST_DATA):
        if not level or sum(map(len, level)) > _MOST_DATA:
            break
        members = gc.get_referents(*level)
        kinds = set(map(type, members))
        if not all(issubclass(kind, _PLAIN) for kind in kinds - _CONTAINERS):
            break
        if kinds.isdisjoint(_CONTAINERS):
            return True
        level = list(compress(members, map(_CONTAINERS.__contains__, map(type, members))))
    return False


def _list_members(value: Any) -> Any:
    if has_type(value, dict):
        return list(dict.values(value))
    if has_type(value, (list, tuple)):
        return value
    if has_type(value, (np.ndarray, torch.Tensor)):
        return ()
    if has_type(value, functools.partial):
        return value.func, value.args, value.keywords
    if has_type(value, (types.MethodType, types.BuiltinMethodType)):
        return value.__self__, getattr(value, "__func__", None)
    if has_type(value, types.FunctionType):
        return list(_list_function_members(value))
    if has_type(value, types.ModuleType):
        return list(vars(value).values()) if is_users_module(value.__name__) else ()
    if has_type(value, type):
        is_users = is_users_module(value.__module__)
        return [*vars(value).values(), *value.__bases__] if is_users else ()
    return type(value), *_find_attributes(value).values()


def _list_hidden_members(value: Any) -> Any:
    """Slots, sets, caches and the like, and the generators among a package's globals."""
    if has_type(value, np.ndarray):
        return value.ravel() if value.dtype == object else ()
    if has_type(value, (types.FunctionType, type, types.ModuleType)):
        name = str(value.__name__ if has_type(value, types.ModuleType) else value.__module__)
        package = name.partition(".")[0]
        own = list(vars(value).values()) if has_type(value, types.FunctionType) else []
        if package in _NEVER_THE_USERS or package in sys.stdlib_module_names:
            return own
        names = {} if is_users_module(name) else _find_attributes(sys.modules[name])
        return own + [each for each in list(names.values()) if has_type(each, GENERATORS)]
    is_leaf = has_type(value, (torch.Tensor, types.BuiltinMethodType, *GENERATORS))
    return () if is_leaf else gc.get_referents(value)


def _find_attributes(value: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else dict(attributes)


def _list_function_members(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # An empty cell equals only another.
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__)
    if is_users_module(function.__module__):
        yield from map(function.__globals__.get, _list_names(function.__code__))


def uses_any_name(contents: Iterable[Any], names: Set[str]) -> bool:
    """Whether a function of the user's among `contents` uses one of these globals or attributes."""
    functions = (each for each in contents if has_type(each, types.FunctionType))
    own = (each.__code__ for each in functions if is_users_module(each.__module__))
    return any(not names.isdisjoint(_list_names(code)) for code in own)


def resizes_arrays(contents: Iterable[Any]) -> bool:
    """Such code needs tensors that own their memory, not mapped ones."""
    return uses_any_name(contents, {"resize_", "resize_as_"})


def _list_names(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that code uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _list_names(constant)
