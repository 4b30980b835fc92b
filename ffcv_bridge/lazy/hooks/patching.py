"""Puts a hook on a function, by replacing its code and not the function itself.

So every reference to it is hooked: a name that was imported earlier, an entry in torchvision's
registry of kernels, or a step in the user's list. It keeps its identity, and pickles as before.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

Library = Callable[..., Any]  # A function as it was before its hook.
Hook = Callable[..., Any]  # Takes the original function, and then the arguments of the call.


_PREFIX = "_bridge_hook_"
_bridge_hook_: Any = None  # Each copy of the code below names a global of its library instead.


def _call_hook(*args: Any, **kw: Any) -> Any:
    return _bridge_hook_(*args, **kw)


def hook(owner: Any, name: str, replacement: Hook) -> bool:
    """Hook a module's or a class's function. Returns False if it is not the library's own."""
    found = vars(owner).get(name) or _call_hook
    function = inspect.unwrap(getattr(found, "fget", found), stop=is_hooked)
    package = (owner.__name__ if inspect.ismodule(owner) else owner.__module__).partition(".")[0]
    if type(function) is not FunctionType or function.__closure__ or is_hooked(function):
        return False
    if function.__globals__["__name__"].partition(".")[0] != package:
        return False
    original = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    for attribute in ("__kwdefaults__", "__annotations__", "__module__", "__qualname__"):
        setattr(original, attribute, getattr(function, attribute))
    vars(original).update(vars(function))
    # `inspect` and TorchScript go on seeing the original.
    vars(function).update(__wrapped__=original, __prepare_scriptable__=lambda: original)
    names = {"co_name": original.__name__, "co_qualname": original.__qualname__}
    own = f"{_PREFIX}{id(original)}"
    function.__globals__[own] = partial(replacement, original)
    function.__code__ = _call_hook.__code__.replace(co_names=(own,), **names)  # type: ignore[arg-type]
    return True


def is_hooked(function: Any) -> bool:
    return type(function) is FunctionType and _PREFIX in "".join(function.__code__.co_names[:1])
