"""What `compile` returns for a Dataset: a proxy, which reads its samples with the hooks acting."""

import copy
import inspect
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, wraps
from types import MethodType
from typing import Any

from torch.utils.data import Dataset

from ffcv_bridge.lazy.checks import Report, read_report, report_for_spawning
from ffcv_bridge.lazy.entry import read_compiled
from ffcv_bridge.lazy.hooks import install_hooks
from ffcv_bridge.lazy.mimicry import Mimic
from ffcv_bridge.lazy.trials import explain_dataset

_READING = ("__getitem__", "__getitems__", "__next__")
# Python looks for these in the class, so a proxy's class has those that the Dataset's has.
_FORWARDED = (
    *("__len__", "__bool__", "__contains__", "__reversed__", "__setitem__", "__delitem__"),
    *("__call__", "__enter__", "__exit__", "__str__"),
)


def compile_dataset(dataset: Any) -> Any:
    install_hooks()
    if issubclass(type(dataset), CompiledDataset):
        return dataset
    cls: Any = type(dataset)
    proxy: Any = object.__new__(_find_proxy_class(cls))
    object.__setattr__(proxy, "__wrapped__", dataset)
    return proxy


def find_original(dataset: Any) -> Any:
    return dataset.__wrapped__ if issubclass(type(dataset), CompiledDataset) else dataset


def is_dataset(value: object) -> bool:
    """A `DataLoader` takes any object with `__getitem__`, such as Hugging Face's Datasets."""
    cls = type(value)
    is_indexed = hasattr(cls, "__getitem__") and cls.__module__ != "builtins"
    return isinstance(value, Dataset) or (is_indexed and not callable(value))


class CompiledDataset:
    """Passes for an instance of the Dataset's class, and has no state but the Dataset's own.

    A subclass would run the class's `__init_subclass__` and `__del__` once more, and could not
    share slots.
    """

    __slots__ = ("__weakref__", "__wrapped__")
    __wrapped__: Any
    _run_compiled = staticmethod(read_compiled)

    def __getattr__(self, name: str) -> Any:
        dataset = object.__getattribute__(self, "__wrapped__")
        if name == "explain" and not hasattr(dataset, name):
            return partial(explain_dataset, self)
        value = getattr(dataset, name)
        if name in _READING and value:
            return lambda *args: read_compiled(partial(value, *args))
        return _keep_compiled(self, value) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return f"compile({self.__wrapped__!r})"

    def __copy__(self) -> object:
        return compile_dataset(copy.copy(self.__wrapped__))

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _restore, (self.__wrapped__, *report_for_spawning())


def _restore(dataset: object, *reports: Report) -> object:
    for report in reports:
        read_report(report)
    return compile_dataset(dataset)


def _keep_compiled(proxy: CompiledDataset, method: MethodType) -> object:
    """A method that derives a Dataset, such as `shuffle` or `shard`, gives a compiled one."""
    dataset = proxy.__wrapped__

    @wraps(method.__func__)
    def call(_: CompiledDataset, /, *args: object, **kw: object) -> object:
        result = method(*args, **kw)
        if result is dataset:
            return proxy
        return compile_dataset(result) if type(result) is type(dataset) else result

    return MethodType(call, proxy) if method.__self__ is dataset else method


def _get_item(proxy: CompiledDataset, index: object) -> object:
    return read_compiled(partial(operator.getitem, proxy.__wrapped__, index))


def _iterate(proxy: CompiledDataset) -> Iterator[object]:
    """The iterator's proxy keeps its other methods, such as `state_dict` and `close`."""
    return compile_dataset(read_compiled(partial(iter, proxy.__wrapped__), is_sample=False))


def _advance(proxy: CompiledDataset) -> object:
    return read_compiled(partial(next, proxy.__wrapped__))


def _forward(name: str) -> Callable[..., object]:
    return lambda proxy, *args, **kw: proxy.__getattr__(name)(*args, **kw)


class _ProxyClass(Mimic):
    """Lets `type(dataset)` give the class's constants, and make more Datasets."""

    def __getattr__(cls, name: str) -> object:
        return getattr(cls.mimicked, name)

    def __call__(cls, *args: object, **kw: object) -> object:
        return compile_dataset(cls.mimicked(*args, **kw))


@lru_cache
def _find_proxy_class(cls: type) -> type:
    methods: dict[str, object] = {name: _forward(name) for name in _FORWARDED}
    methods |= {"__getitem__": _get_item, "__iter__": _iterate, "__next__": _advance}
    methods["__add__"] = getattr(cls, "__add__", None)  # torch's concatenates its operands.
    own = {name for base in cls.__mro__[:-1] for name in vars(base)}
    body = {name: method for name, method in methods.items() if name in own}
    return _ProxyClass(cls.__name__, (CompiledDataset,), body | {"__slots__": ()}, mimics=cls)
