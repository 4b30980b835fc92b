"""Lets a transform in a worker use an object that stays in the main process, such as a loader.

A transform that is a method of a data module can reach the loader, its iterator and the trainer.
It seldom uses them, and they cannot be sent. In a worker each is a proxy that asks the main
process, so what the transform does read is current.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from ffcv_bridge.calling.contents import has_type, is_resident

_DATA = (type(None), bool, int, float, str, bytes, list, tuple, dict, set, range)
_DATA += (np.ndarray, np.generic, torch.Tensor)  # type: ignore[assignment]


class Query(NamedTuple):
    """Apply `function` to the attribute at `path` of a resident. With none, get the attribute."""

    resident: int
    path: tuple[str, ...]
    function: Callable[[Any], Any] | None = None


class StaysRemote:
    """The answer for an attribute that is not plain data."""


def find_obstacle(contents: Sequence[Any], owner: int) -> str | None:
    """Say why proxies will not do for the residents among a transform's contents, if so.

    They will for a data module, which holds the loader `owner` or a trainer. A transform that holds
    only other loaders, or an iterator over one, takes batches from them.
    """
    residents = list(filter(is_resident, contents))
    iterators = [each for each in residents if isinstance(each, Iterator)]
    loaders = [each for each in residents if isinstance(each, Iterable)]
    own = [each for each in loaders if id(getattr(each, "_loader", each)) == owner]
    if any(each not in own for each in iterators) or (residents == loaders and loaders and not own):
        return "it holds another loader"
    if residents and any(has_type(each, torch.Tensor) and each.is_cuda for each in contents):
        return "it belongs to an object with tensors on a GPU, which every worker would load"
    return None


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

    def __setattr__(self, name: str, value: Any) -> None:
        self._apply(operator.methodcaller("__setattr__", name, value))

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
        raise TypeError(
            "a transform in a worker cannot iterate over a loader of the main process. Make the "
            "iterator beforehand and let the transform hold it, which keeps it in that process"
        )

    def _apply(self, function: Callable[[Any], Any]) -> Any:
        return self._ask(self._query._replace(function=function))
