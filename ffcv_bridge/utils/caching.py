"""Caches: of a property's value, and of facts about classes."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

Result = TypeVar("Result")

if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """Takes no lock, which a forked child could inherit held. Python 3.11's takes one.

        Several threads may compute the value at once. They all get the first result.
        """

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


def cache_by_class(function: Callable[..., Result]) -> Callable[..., Result]:
    """Like `functools.cache`, but the first argument is a class, which is not kept alive.

    Results must not refer to the class.
    """
    results = weakref.WeakKeyDictionary[type, dict[object, Result]]()

    @functools.wraps(function)
    def look_up(cls: type, *arguments: object) -> Result:
        try:
            return results[cls][arguments]
        except KeyError:
            return results.setdefault(cls, {}).setdefault(arguments, function(cls, *arguments))

    return look_up
