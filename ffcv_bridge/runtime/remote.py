"""Lets a transform in a worker use an object that stays in the main process, such as a loader.

A transform that is a method of a data module can reach the loader, its iterator and the trainer.
It seldom uses them, and they cannot be sent. In a worker each is a proxy that asks the main
process, so what the transform does read is current.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

_DATA = (type(None), bool, int, float, str, bytes, list, tuple, dict, set, range)
_DATA += (np.ndarray, np.generic, torch.Tensor)  # type: ignore[assignment]


class Query(NamedTuple):
    """Apply `function` to the attribute at `path` of a resident. With none, get the attribute."""

    resident: int
    path: tuple[str, ...]
    function: Callable[[Any], Any] | None = None


class StaysRemote:
    """The answer for an attribute that is not plain data."""


def answer(query: Query, residents: Sequence[Any]) -> Any:
    value = reduce(getattr, query.path, residents[query.resident])
    if query.function is not None:
        return query.function(value)
    return value if isinstance(value, _DATA) else StaysRemote()


class Remote:
    def __init__(self, ask: Callable[[Query], Any], resident: int, path: tuple[str, ...] = ()):
        vars(self).update(_ask=ask, _query=Query(resident, path))

    def __getattr__(self, name: str) -> Any:
        resident, path, _ = self._query
        value = self._ask(Query(resident, (*path, name)))
        return Remote(self._ask, resident, (*path, name)) if type(value) is StaysRemote else value

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._apply(operator.methodcaller("__call__", *arguments, **keywords))

    def __getitem__(self, key: Any) -> Any:
        return self._apply(operator.itemgetter(key))

    def __len__(self) -> int:
        return self._apply(len)

    def __bool__(self) -> bool:
        return self._apply(bool)

    def __str__(self) -> str:
        return self._apply(str)

    def __iter__(self) -> Any:
        raise TypeError("a transform in a worker cannot iterate over a loader of the main process")

    def _apply(self, function: Callable[[Any], Any]) -> Any:
        return self._ask(self._query._replace(function=function))
