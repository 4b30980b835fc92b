"""Copies just enough of the user's objects and functions to put replacements into them.

Only the objects on a path to something replaced are copied, and shallowly. Everything else is
shared with the original. What cannot be copied safely is left alone, and still works.
"""

import builtins
import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ffcv_bridge.calling.contents import (
    has_type,
    is_users_module,
    list_names,
)
from ffcv_bridge.tracing.copyable import (
    can_copy,
    find_dict,
    is_container,
    is_followed,
    list_attributes,
    list_pinned,
    list_used_globals,
)
from ffcv_bridge.tracing.mirrors import Mirrors, list_slots, read_fields

_MAX_OBJECTS = 20_000
_WRAPPERS = (staticmethod, classmethod)


@dataclass
class _Methods:
    """A class as the holder of its instances' methods. References to the class are not replaced."""

    cls: type


class Target(NamedTuple):
    """How to make the stand-in for an object."""

    base: type  # The class whose method `entry` is intercepted.
    entry: str
    unsearched: frozenset[str]  # Attributes whose values are never replaced.


class Substitution:
    """The copy of `root`, with `overrides` (by id) in place, and a stand-in for each target.

    `intercept(original, target, library_method)` returns the stand-in's own version of the method.
    """

    def __init__(
        self,
        root: Any,
        overrides: Mapping[int, Any],
        find_target: Callable[[Any], Target | None],
        intercept: Callable[[Any, Target, Any], Callable[..., Any]],
    ) -> None:
        self._find_target, self._intercept = find_target, intercept
        self._copies: dict[int, Any] = dict(overrides)
        self._originals = {id(each): each.__wrapped__ for each in overrides.values()}
        self._classes: dict[type, _Methods] = {}
        self._alive: dict[int, Any] = {id(root): root}  # So that no id is used twice.
        self.names: set[str] = set()  # The globals and attributes that the code uses.
        self.overridden: set[int] = set()  # The ids of the functions that it uses overrides for.
        self.mirrors = Mirrors(self.get_copy, lambda it: self._originals.get(id(it), it))
        self._holders = self._find_holders(root)
        self.root = self._replace(root)
        self._alive = {key: it for key, it in self._alive.items() if key in self._copies}

    def get_copy(self, value: Any) -> Any:
        return self._copies.get(id(value), value)

    def _find_holders(self, root: Any) -> set[int]:
        """Return the ids of the targets, and of what leads to a target or an override."""
        parents, found, waiting = defaultdict(list), [], deque([root])
        pinned: set[int] = set()
        while waiting and len(self._alive) < _MAX_OBJECTS:
            value = waiting.popleft()
            if id(value) in self._copies:
                found.append(id(value))
                self.overridden.add(id(value))
                continue
            if can_copy(value) and self._find_target(value):
                found.append(id(value))
            pinned.update(map(id, list_pinned(value)))
            for holder, child in self._list_edges(value):
                parents[id(child)].append(id(holder))
                if id(child) not in self._alive:
                    self._alive[id(child)] = child
                    waiting.append(child)
        holders: set[int] = set()
        while found:
            if (key := found.pop()) not in holders and (key not in pinned or key in self._copies):
                holders.add(key)
                found += parents[key]
        return holders

    def _list_edges(self, value: Any) -> Iterator[tuple[Any, Any]]:
        """Yield pairs of a holder and what it holds. A function also yields its modules' pairs."""
        children: Iterable[Any] = ()
        if is_container(value):
            children = value.values() if isinstance(value, dict) else value
        elif type(value) is types.SimpleNamespace:
            children = vars(value).values()
        elif type(value) is functools.partial:
            children = value.func, value.args, value.keywords
        elif type(value) is types.MethodType:
            children = value.__func__, value.__self__
        elif type(value) in _WRAPPERS:
            children = (value.__func__,)
        elif type(value) is types.CellType:
            children = read_fields(value).values()
        elif type(value) is types.FunctionType:
            children = *(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__
            yield from self._list_globals(value)
        elif type(value) is _Methods:
            children = [it for cls in value.cls.__mro__ for it in list_attributes(cls).values()]
        elif can_copy(value):
            methods = self._classes.setdefault(type(value), _Methods(type(value)))
            children = methods, *read_fields(value).values(), *self._get_attributes(value).values()
        for child in list(children):
            if not has_type(child, (str, int, float, type(None))):
                yield value, child

    def _get_attributes(self, instance: Any) -> dict[str, Any]:
        target = self._find_target(instance)
        skipped = target.unsearched if target else ()
        return {name: it for name, it in find_dict(instance).items() if name not in skipped}

    def _list_globals(self, function: Any) -> Iterator[tuple[Any, Any]]:
        if not is_followed(function.__module__):
            return
        names = dict.fromkeys(list_names(function.__code__))
        self.names |= names.keys()
        if (used := list_used_globals(function.__code__)) is None:
            return
        own = vars(builtins) if is_users_module(function.__module__) else {}
        spaces, seen = [(function, own), (function, function.__globals__)], set()
        for holder, space in spaces:
            for value in (
                space[name] for name in (used if holder is function else names) if name in space
            ):
                if type(value) is types.ModuleType and value not in seen:
                    seen.add(value)
                    spaces.append((value, vars(value)))
                is_foreign = type(value) is types.FunctionType and not (
                    is_users_module(value.__module__) or value.__module__ == function.__module__
                )
                if id(value) in self._copies or not is_foreign:
                    yield holder, value

    def _replace(self, value: Any) -> Any:
        if id(value) in self._copies or id(value) not in self._holders:
            return self.get_copy(value)
        kind, replace = type(value), self._replace
        if kind is types.FunctionType:
            return self._copy_function(value)
        if kind in (list, dict, OrderedDict, types.CellType):
            return self._mirror(value, self._note(value, kind()))
        if kind is defaultdict:
            return self._mirror(value, self._note(value, kind(value.default_factory)))
        if kind is types.SimpleNamespace:
            self._mirror(vars(value), vars(self._note(value, kind())))
            return self.get_copy(value)
        if issubclass(kind, tuple):
            copy: Any = tuple.__new__(kind, map(replace, value))
        elif kind is functools.partial:
            copy = kind(replace(value.func), *replace(value.args), **replace(value.keywords))
            copy.__dict__ = vars(value)
        elif kind is types.MethodType:
            copy = kind(replace(value.__func__), replace(value.__self__))
        elif kind in _WRAPPERS:
            copy = kind(replace(value.__func__))
        elif kind is types.ModuleType:
            copy = _make_module(value, self.get_copy)
        else:
            return self._copy_instance(value)
        return self._copies.get(id(value)) or self._note(value, copy)  # A cycle may have made one.

    def _note(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)], self._originals[id(copy)] = copy, value
        return copy

    def _mirror(self, original: Any, copy: Any) -> Any:
        for child in read_fields(original).values():
            self._replace(child)
        self.mirrors.add(original, copy)
        return copy

    def _copy_function(self, function: Any) -> Any:
        cells = function.__closure__ or ()
        new_cells = [it for it in cells if id(it) in self._holders and id(it) not in self._copies]
        for cell in new_cells:  # They are filled last, as one may hold this function.
            self._note(cell, types.CellType())
        held = [it for _, it in self._list_globals(function) if id(it) in self._holders]
        space = _Globals(function, self.get_copy) if held else function.__globals__
        closure = tuple(map(self.get_copy, cells))
        copy = types.FunctionType(function.__code__, space, function.__name__, None, closure)
        self._note(function, copy).__dict__ = vars(function)
        copy.__module__, copy.__qualname__ = function.__module__, function.__qualname__
        copy.__defaults__ = self._replace(function.__defaults__)
        copy.__kwdefaults__ = self._replace(function.__kwdefaults__)
        for cell in new_cells:
            self._mirror(cell, self.get_copy(cell))
        for value in held:
            self._replace(value)
        return copy

    def _copy_instance(self, instance: Any) -> Any:
        cls, target = type(instance), self._find_target(instance)
        methods = {
            name: value
            for owner in reversed(cls.__mro__)
            for name, value in vars(owner).items()
            if not (target and name == target.entry and issubclass(target.base, owner))
        }
        class_methods = [name for name, it in methods.items() if type(it) is classmethod]
        methods = {name: it for name, it in methods.items() if id(it) in self._holders}
        copy_class, intercepting = cls, None
        if target or methods:
            # The interceptor comes just before the library's class, so `super()` reaches it too.
            intercepting = target and _make_subclass(target.base, _Inner, target.base)
            bases = [cls] * (not target or cls is not target.base) + [intercepting] * bool(target)
            copy_class = _make_subclass(cls, _Outer, *bases)
            type.__setattr__(copy_class, "__reduce_ex__", self._make_reducer(instance))
            for name in (*methods, *(it for it in class_methods if it[:2] != "__")):
                type.__setattr__(copy_class, name, _ClassAttribute(cls, name, self.get_copy))
        copy = self._note(instance, object.__new__(copy_class))
        if target and intercepting:
            library = self._replace(getattr(target.base, target.entry))
            type.__setattr__(intercepting, target.entry, self._intercept(instance, target, library))
        if any(id(each) in self._holders for each in self._get_attributes(instance).values()):
            for value in self._get_attributes(instance).values():
                self._replace(value)
            self.mirrors.add(find_dict(instance), find_dict(copy))
        elif cls.__dictoffset__:
            object.__setattr__(copy, "__dict__", find_dict(instance))
        if list_slots(cls):
            self._mirror(instance, copy)
        for value in methods.values():
            self._replace(value)
        return copy

    def _make_reducer(self, instance: Any) -> Callable[..., Any]:
        def reduce(_: Any, protocol: int) -> Any:
            self.mirrors.push()
            return instance.__reduce_ex__(protocol)

        return reduce


class _Outer:
    """The first base of our subclasses. It keeps a library from registering them as its own."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


class _Inner:
    __slots__ = ()
    __init_subclass__ = vars(_Outer)["__init_subclass__"]


class _ClassAttribute:
    """Reads an attribute of the original class at each use. Class methods get that class too."""

    def __init__(self, cls: type, name: str, get_copy: Callable[[Any], Any]) -> None:
        self._cls, self._name, self._get_copy = cls, name, get_copy

    def __get__(self, instance: Any, _: Any = None) -> Any:
        for owner in self._cls.__mro__:
            if self._name in owner.__dict__:
                value = self._get_copy(owner.__dict__[self._name])
                bind = getattr(type(value), "__get__", None)
                return bind(value, instance, self._cls) if bind else value
        raise AttributeError(self._name)


def is_copy_class(cls: type) -> bool:
    return _Outer in cls.__bases__


def _make_subclass(like: type, *bases: Any) -> type:
    """Return a subclass that passes for `like`. Its metaclass's own `__new__` is not run."""
    namespace: dict[str, Any] = {"__module__": like.__module__, "__slots__": ()}
    namespace["__qualname__"] = like.__qualname__
    namespace |= {"__class__": property(lambda _: like)} if _Outer in bases else {}
    return type.__new__(type(like), like.__name__, bases, namespace)


class _Globals(dict[str, Any]):
    """A function's globals as its copy sees them: always current, but with replacements."""

    def __init__(self, function: Any, get_copy: Callable[[Any], Any]) -> None:
        self._real, self._get_copy = function.__globals__, get_copy
        super().__init__({name: it for name, it in self._real.items() if name.startswith("__")})

    def __missing__(self, name: str) -> Any:
        is_builtin = name not in self._real
        value = vars(builtins)[name] if is_builtin else self._real[name]
        copy = self._get_copy(value)
        if is_builtin or type(value) is types.ModuleType:  # These are never rebound in practice.
            self[name] = copy
        return copy


def _make_module(module: Any, get_copy: Callable[[Any], Any]) -> types.ModuleType:
    class Module(types.ModuleType):
        def __getattribute__(self, name: str) -> Any:
            return get_copy(getattr(module, name))

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(module, name, value)

    return Module(module.__name__)
