"""Lets a transform in a worker use an object that stays in the main process, such as a loader.

A transform that is a method of a data module can reach the loader, its iterator and the trainer.
It seldom uses these main-process objects, and they cannot be pickled. In a worker each becomes a
proxy that queries the main process, so any value that the transform reads is current.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from ffcv_bridge.adapters.calling.contents import has_type, stays_in_main_process

_BUILTIN_DATA = type(None), int, float, str, bytes, list, tuple, dict, set, range
_DATA = *_BUILTIN_DATA, np.ndarray, np.generic, torch.Tensor


class Query(NamedTuple):
    """Asks for the attribute at `path` of a main-process object, or for `function` of it."""

    number: int
    path: tuple[str, ...]
    function: Callable[[Any], object] | None = None


class StaysRemote:
    """The answer to a query for an attribute that is not plain data, and so needs a proxy too."""


def find_obstacle(contents: Sequence[Any], owner: int) -> str | None:
    """Return why proxies cannot replace the main-process objects in `contents`, or None.

    Proxies work for a data module, which holds the loader `owner` or a trainer. They do not for a
    transform that holds only other loaders, or an iterator over one, as it takes batches from them.
    """
    main_objects = list(filter(stays_in_main_process, contents))
    iterators = [value for value in main_objects if isinstance(value, Iterator)]
    loaders = [value for value in main_objects if isinstance(value, Iterable)]
    own = [loader for loader in loaders if id(getattr(loader, "_loader", loader)) == owner]
    holds_only_others = main_objects == loaders and loaders and not own
    if any(iterator not in own for iterator in iterators) or holds_only_others:
        return "it holds another loader"
    if main_objects and any(has_type(value, torch.Tensor) and value.is_cuda for value in contents):
        return "it belongs to an object with tensors on a GPU, which every worker would load"
    return None


def answer(query: Query, main_objects: Sequence[object]) -> object:
    value = reduce(getattr, query.path, main_objects[query.number])
    if query.function is not None:
        return query.function(value)
    return value if isinstance(value, _DATA) else StaysRemote()


class Remote:
    """The proxy for the attribute at `path` of the main-process object with this number."""

    def __init__(self, ask: Callable[[Query], object], number: int, path: tuple[str, ...] = ()):
        vars(self).update(_ask=ask, _query=Query(number, path))

    def __getattr__(self, name: str) -> Any:
        number, path, _ = self._query
        value = self._ask(Query(number, (*path, name)))
        return Remote(self._ask, number, (*path, name)) if type(value) is StaysRemote else value

    def __setattr__(self, name: str, value: object) -> None:
        self._apply(operator.methodcaller("__setattr__", name, value))

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self._apply(operator.methodcaller("__call__", *arguments, **keywords))

    def __getitem__(self, key: object) -> object:
        return self._apply(operator.itemgetter(key))

    def __len__(self) -> int:
        return self._apply(len)

    def __bool__(self) -> bool:
        return self._apply(bool)

    def __str__(self) -> str:
        return self._apply(str)

    def __iter__(self) -> Iterator[object]:
        raise TypeError(
            "a transform in a worker cannot iterate over a loader of the main process. Make the "
            "iterator beforehand and let the transform hold it, which keeps it in that process"
        )

    def _apply(self, function: Callable[[Any], object]) -> Any:
        return self._ask(self._query._replace(function=function))
