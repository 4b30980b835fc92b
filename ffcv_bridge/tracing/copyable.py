"""The rules for which of the user's objects `substitution.py` may search and copy."""

import argparse
import dis
import functools
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ffcv_bridge.calling.contents import (
    has_type,
    is_users_module,
    list_names,
    stays_in_main_process,
)

_MAX_LENGTH = 1024
_CONTAINERS = (list, tuple, dict, OrderedDict, defaultdict)
_COLLECTIONS = (list, tuple, dict, set, frozenset, deque)  # With subclasses, we cannot copy them.
# Code in these packages keeps its globals, apart from the modules in `_FOLLOWED`.
_CLOSED = {"PIL", "albumentations", "ffcv", "ffcv_bridge", "kornia", "numpy", "timm", "torch"}
_CLOSED |= {"torchvision", "transformers", *sys.stdlib_module_names}
_FOLLOWED = ("timm.data.", "torchvision.transforms.transforms")
# Code that does these things needs its real globals.
_NEEDS_GLOBALS = {"DELETE_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"}


def is_followed(module: Any) -> bool:
    is_closed = str(module).partition(".")[0] in _CLOSED and not is_users_module(module)
    return not is_closed or module.startswith(_FOLLOWED)


def list_attributes(cls: type) -> dict[str, Any]:
    """The methods and class attributes that may run or be used during a call."""
    attributes = vars(cls) if is_followed(cls.__module__) else {}
    return {name: it for name, it in attributes.items() if name == "__call__" or name[:2] != "__"}


def is_container(value: Any) -> bool:
    """Whether it is a list, a dict, a tuple or a named tuple that we can copy."""
    cls = type(value)
    is_named = issubclass(cls, tuple) and hasattr(cls, "_fields") and not cls.__dictoffset__
    return (cls in _CONTAINERS or is_named) and len(value) <= _MAX_LENGTH


def list_pinned(value: Any) -> Iterator[Any]:
    """Yield what must not be copied, as the code may look for it among these keys or members."""
    is_function = type(value) is types.FunctionType and is_followed(value.__module__)
    if is_function and list_used_globals(value.__code__) is None:  # The search ends here.
        held = (value.__globals__.get(name) for name in list_names(value.__code__))
        yield from (it for each in held if not callable(each) for it in list_pinned(each))
    base: Any = next((each for each in _COLLECTIONS if has_type(value, each)), None)
    if base is None or (base is not dict and is_container(value)):
        return
    members = list(islice(base.__iter__(value), _MAX_LENGTH))
    if base is dict and not is_container(value):
        members += islice(dict.values(value), _MAX_LENGTH)
    for member in members:
        yield member
        if type(member) is tuple:
            members += member
        elif type(member) is types.MethodType:
            members += member.__func__, member.__self__


def find_dict(instance: Any) -> dict[str, Any]:
    return object.__getattribute__(instance, "__dict__") if type(instance).__dictoffset__ else {}


def can_copy(value: Any) -> bool:
    """Whether `value` is an instance of a Python class, with no state but its attributes."""
    cls: Any = type(value)
    package = str(cls.__module__).partition(".")[0]
    if cls.__new__ is not object.__new__ or hasattr(cls, "__del__"):
        return False
    if package == "ffcv_bridge":  # Our own wrappers, apart from `wrap` and `compile`.
        return "__wrapped__" in find_dict(value)
    is_data = package in ("PIL", "numpy", *sys.stdlib_module_names) and not is_users_module(package)
    return cls is argparse.Namespace if is_data else not stays_in_main_process(value)


@functools.lru_cache(maxsize=1024)
def list_used_globals(code: types.CodeType) -> tuple[str, ...] | None:
    """Return the globals that `code` and its nested code load. None if it needs the real ones."""
    instructions = list(dis.get_instructions(code))
    nested = [list_used_globals(it) for it in code.co_consts if isinstance(it, types.CodeType)]
    if None in nested or not {"eval", "exec", "globals"}.isdisjoint(code.co_names):
        return None
    if any(each.opname in _NEEDS_GLOBALS for each in instructions):
        return None
    names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
    return tuple(dict.fromkeys([*names, *(name for each in nested for name in each or ())]))
