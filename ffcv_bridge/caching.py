"""A cache for facts about classes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def cache_by_class(function: Callable[..., Result]) -> Callable[..., Result]:
    """Like `functools.cache`, but the first argument is a class, which is not kept alive.

    Tracing makes new classes in every epoch, and they hold that epoch's programs. Results must not
    refer to the class.
    """
    results = weakref.WeakKeyDictionary[type, dict[Any, Result]]()

    @functools.wraps(function)
    def look_up(cls: type, *arguments: Any) -> Result:
        try:
            return results[cls][arguments]
        except KeyError:
            return results.setdefault(cls, {}).setdefault(arguments, function(cls, *arguments))

    return look_up
