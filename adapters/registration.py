"""`register`: declares which library transform a user's class is equivalent to, to compile it."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[[Any], Any])

EQUIVALENTS: dict[type, Callable[[Any], Any]] = {}


def register(cls: type) -> Callable[[Function], Function]:
    """Decorate a function that maps an instance of `cls` to an equivalent library transform.

    Instances of `cls` then run compiled, wherever their equivalent would. The function is called
    again for each epoch, so it sees changed settings, and it may return None for an instance that
    has no equivalent. Subclasses of `cls` are not covered.

    The parity check compares the instance with the compiled equivalent. If they differ, the loader
    warns and calls the instance itself.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register() takes a class, not {cls!r:.60}. Write @register(YourClass).")

    def decorate(function: Function) -> Function:
        EQUIVALENTS[cls] = function
        return function

    return decorate
