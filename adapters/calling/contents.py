"""Searches a transform's object graph for generators, other transforms, arrays and libraries."""

import contextlib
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
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ffcv_bridge.adapters.registry import LIBRARIES
from ffcv_bridge.utils.caching import cache_by_class

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
LARGE_BYTES = 1 << 16  # Arrays of at least this size are mapped, not copied with their transform.

_PLAIN = (str, bytes, int, float, complex, type(None), np.generic, types.CodeType)
_CALL_STACK = (types.FrameType, types.TracebackType)
_CONTAINERS = frozenset({dict, list, tuple})
_OFTEN_EMPTY = _CONTAINERS | {OrderedDict, set}  # A torch module has a dozen empty ones, for hooks.
# See `_is_bulk_data`.
_MIN_BULK_LENGTH = 256
_MAX_BULK_DEPTH = 6
_MAX_BULK_ITEMS = 1 << 26
_LIBRARY_PACKAGES = LIBRARIES | {"ffcv", "ffcv_bridge", "numpy", "PIL"}
# (package, class). These own threads and files, and refer to the whole training program.
_MAIN_PROCESS_CLASSES = {
    ("ffcv", "Loader"),
    ("ffcv_bridge", "Loader"),
    ("ffcv_bridge", "LoaderIterator"),
    ("lightning", "Trainer"),
    ("pytorch_lightning", "Trainer"),
}


def is_users_module(name: str | None) -> bool:
    """Whether the module is part of the training program rather than an installed package."""
    if name is None or name not in sys.modules or name == "__main__":
        return True
    path = _find_attributes(sys.modules[name]).get("__file__")
    if not isinstance(path, str) or name.partition(".")[0] in _LIBRARY_PACKAGES:
        return False
    return path.endswith(".py") and not _is_installed(name, path)


@functools.cache
def _is_installed(name: str, path: str) -> bool:
    """Packages are also installed on `PYTHONPATH`, by `pip --target` and a cluster's modules."""
    if path.startswith(_list_install_folders()):
        return True
    depth = name.count(".") + path.endswith("__init__.py")
    folders = Path(path).parents
    return depth < len(folders) and Path(path) in _list_recorded_files(folders[depth])


@functools.cache
def _list_recorded_files(folder: Path) -> frozenset[Path]:
    """Return the Python files that an installer has put in `folder`."""
    names: list[str] = []
    with contextlib.suppress(OSError, ValueError):
        for record in folder.glob("*.dist-info/RECORD"):
            names += [line.partition(",")[0] for line in record.read_text().splitlines()]
    return frozenset(folder / name for name in names if name.endswith(".py"))


@functools.cache
def _list_install_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()


def stays_in_main_process(value: object) -> bool:
    """Whether `value` is a main-process object, like a loader: never searched, copied or sent."""
    cls: Any = type(value)
    return _is_main_process_class(cls)


@cache_by_class
def _is_main_process_class(cls: type) -> bool:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)
    return not _MAIN_PROCESS_CLASSES.isdisjoint(names)


def has_trainer(value: object) -> bool:
    """Whether a Lightning module has a trainer. A copy drops it, so `current_epoch` becomes 0."""
    return has_type(value, torch.nn.Module) and stays_in_main_process(vars(value).get("_trainer"))


def has_type(value: object, classes: type | tuple[type, ...]) -> bool:
    """Like `isinstance`, but without reading `__class__`, which would trigger lazy proxies."""
    return issubclass(type(value), classes)


class Found(NamedTuple):
    """An object found by `search`, linked to the object that refers to it."""

    value: Any
    holder: "Found | None"

    @property
    def path(self) -> tuple[Any, ...]:
        """The attribute names, string keys and list indices that lead from the root to `value`."""
        if self.holder is None:
            return ()
        children = self.holder.value
        if has_type(children, (list, tuple)):
            pairs: Iterable[tuple[Any, Any]] = enumerate(children)
        else:
            named = children if has_type(children, dict) else _find_attributes(children)
            pairs = (pair for pair in dict.items(named) if isinstance(pair[0], str))
        return *self.holder.path, next((key for key, member in pairs if member is self.value), None)


def walk(root: object) -> Iterator[Any]:
    """Yield `root` and every object it reaches, except numbers, strings and plain containers."""
    return (found.value for found in search(root))


def search(root: object, limit: float = float("inf")) -> Iterator[Found]:
    """Yield the same objects as `walk`, with their paths, in the same order in every process.

    The user's functions and classes are followed into the globals that they name. The search skips
    containers longer than `limit`, and stops once it has seen `limit` objects.

    A generator's seed depends on its position in this order, so the order must never change. It is
    breadth first, and objects that only the garbage collector can list come last.
    """
    seen = {id(root): root}  # Keeps them alive, so that no id is used twice.
    waiting = deque([Found(root, None)])
    opaque = deque[Found]()
    plain_types = dict.fromkeys(_PLAIN, True)
    while (waiting or opaque) and len(seen) <= limit:
        if not waiting:
            children = _list_hidden_children((found := opaque.popleft()).value)
        elif type((found := waiting.popleft()).value) in _CONTAINERS:
            is_skipped = len(found.value) > limit or _is_bulk_data(found.value)
            children = () if is_skipped else _list_children(found.value)
        else:
            yield found
            if stays_in_main_process(found.value):
                continue
            children = _list_children(found.value)
            opaque.append(found)
        for child in children if len(children) <= limit else ():
            if (kind := type(child)) in _OFTEN_EMPTY and not child:
                continue
            if kind not in plain_types:
                plain_types[kind] = issubclass(kind, _PLAIN + _CALL_STACK)
            if not plain_types[kind] and id(child) not in seen:
                seen[id(child)] = child
                waiting.append(Found(child, found))
    yield from (found for found in waiting if type(found.value) not in _CONTAINERS)


def _is_bulk_data(container: Any) -> bool:
    """Whether `container` is long and holds only numbers and strings, as annotations do.

    Each nesting depth is checked in bulk, which is far faster than a search.
    """
    containers = [container] if len(container) >= _MIN_BULK_LENGTH else []
    for _ in range(_MAX_BULK_DEPTH):
        if not containers or sum(map(len, containers)) > _MAX_BULK_ITEMS:
            break
        children = gc.get_referents(*containers)
        kinds = set(map(type, children))
        if not all(issubclass(kind, _PLAIN) for kind in kinds - _CONTAINERS):
            break
        if kinds.isdisjoint(_CONTAINERS):
            return True
        containers = list(compress(children, map(_CONTAINERS.__contains__, map(type, children))))
    return False


def _list_children(value: Any) -> Any:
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
        return list(_list_function_children(value))
    if has_type(value, types.ModuleType):
        return list(vars(value).values()) if is_users_module(value.__name__) else ()
    if has_type(value, type):
        is_users = is_users_module(value.__module__)
        return [*vars(value).values(), *value.__bases__] if is_users else ()
    if _is_numbas(type(value)):  # Its other attributes lead to all of the compiler's objects.
        return [_find_attributes(value).get(name) for name in ("py_func", "_dispatcher")]
    return type(value), *_find_attributes(value).values()


def _is_numbas(cls: type) -> bool:
    return str(cls.__module__).startswith("numba.")


def _list_hidden_children(value: Any) -> Any:
    """List what `__slots__`, sets, caches and the like hold, and a package's global generators."""
    if has_type(value, np.ndarray):
        return value.ravel() if value.dtype == object else ()
    if has_type(value, (types.FunctionType, type, types.ModuleType)):
        own = list(vars(value).values()) if has_type(value, types.FunctionType) else []
        owners = value.__mro__ if has_type(value, type) else [value]
        return own + [found for owner in owners for found in _list_installed_generators(owner)]
    is_leaf = has_type(value, (torch.Tensor, types.BuiltinMethodType, *GENERATORS))
    return () if is_leaf or _is_numbas(type(value)) else gc.get_referents(value)


def _list_installed_generators(code: Any) -> list[Any]:
    """List the generators on an installed class, and in the module of any installed code."""
    name = str(code.__name__ if has_type(code, types.ModuleType) else code.__module__)
    package = name.partition(".")[0]
    if package in _LIBRARY_PACKAGES or package in sys.stdlib_module_names or is_users_module(name):
        return []
    values = list(_find_attributes(sys.modules[name]).values())
    values += vars(code).values() if has_type(code, type) else ()
    return [value for value in values if has_type(value, GENERATORS)]


def _find_attributes(value: object) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else dict(attributes)


def _list_function_children(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # Comparing with an empty cell tests for emptiness.
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__)
    if is_users_module(function.__module__):
        yield from map(function.__globals__.get, _list_names(function.__code__))


def uses_any_name(contents: Iterable[Any], names: Set[str]) -> bool:
    """Whether a user function among `contents` uses any of `names` as a global or attribute."""
    functions = (content for content in contents if has_type(content, types.FunctionType))
    own = (function.__code__ for function in functions if is_users_module(function.__module__))
    return any(not names.isdisjoint(_list_names(code)) for code in own)


def resizes_arrays(contents: Iterable[object]) -> bool:
    """Whether user code resizes tensors in place, which fails for memory-mapped ones."""
    return uses_any_name(contents, {"resize_", "resize_as_"})


def _list_names(code: types.CodeType) -> Iterator[str]:
    """Yield the names of the globals and attributes that `code` and its nested code use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _list_names(constant)
