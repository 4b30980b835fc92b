"""Keeps the shallow copies that `substitution.py` makes in step with their originals."""

import contextlib
import gc
import operator
import types
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

_MISSING = object()


class Watch:
    """Notices, in a few microseconds, when containers hold other objects than before."""

    def __init__(self, containers: Sequence[Any], ignored: Sequence[Any] = ()) -> None:
        """The places that now hold one of the objects in `ignored` are not watched."""
        self._containers, self._held = containers, gc.get_referents(*containers)
        unwatched = set(map(id, ignored))
        self._mask = [id(each) not in unwatched for each in self._held] if ignored else None

    def has_changed(self) -> bool:
        held = gc.get_referents(*self._containers)
        matches = map(operator.is_, held, self._held)
        is_same = all(compress(matches, self._mask) if self._mask else matches)
        return not is_same or len(held) != len(self._held)


def list_slots(cls: type) -> list[Any]:
    if cls is types.CellType:
        return [vars(cls)["cell_contents"]]
    members = (each for owner in cls.__mro__ for each in vars(owner).values())
    return [each for each in members if type(each) is types.MemberDescriptorType]


def read_fields(container: Any) -> dict[Any, Any]:
    """Return what a dict, a list, a cell or an instance's slots hold, by key, index or slot."""
    if isinstance(container, dict | list):
        return dict(container if isinstance(container, dict) else enumerate(container))
    fields = {}
    for slot in list_slots(type(container)):
        with contextlib.suppress(AttributeError, ValueError):  # It is empty.
            fields[slot] = slot.__get__(container)
    return fields


class _Side:
    """Either the originals or the copies, with what they held when last synchronized."""

    def __init__(self) -> None:
        self.containers: list[Any] = []
        self.fields: list[dict[Any, Any]] = []
        self.watch = Watch(())


class Mirrors:
    """Pairs of an original container and its copy. Changes to either are applied to the other.

    So the code sees settings that the program changes, and the program sees the code's state.
    """

    def __init__(self, to_copy: Callable[[Any], Any], to_original: Callable[[Any], Any]) -> None:
        self._to_copy, self._to_original = to_copy, to_original
        self._originals, self._copies = _Side(), _Side()

    def add(self, original: Any, copy: Any) -> None:
        """Fill the empty `copy` from `original`."""
        fields = read_fields(original)
        _write(copy, fields, {}, self._to_copy)
        for side, container in ((self._originals, original), (self._copies, copy)):
            side.containers.append(container)
            side.fields.append(read_fields(container))

    def start(self) -> None:
        """Call this once all pairs are added."""
        for side in (self._originals, self._copies):
            side.watch = Watch(side.containers)

    def are_stale(self) -> bool:
        return self._originals.watch.has_changed()

    def pull(self) -> None:
        _synchronize(self._originals, self._copies, self._to_copy)

    def push(self) -> None:
        _synchronize(self._copies, self._originals, self._to_original)


def _synchronize(source: _Side, target: _Side, translate: Callable[[Any], Any]) -> None:
    if not source.watch.has_changed():
        return
    was_changed = target.watch.has_changed()
    for number, container in enumerate(source.containers):
        fields, before = read_fields(container), source.fields[number]
        target.fields[number] |= _write(target.containers[number], fields, before, translate)
        source.fields[number] = fields
    source.watch = Watch(source.containers)
    if not was_changed:  # Otherwise its own changes are still to be applied.
        target.fields = list(map(read_fields, target.containers))
        target.watch = Watch(target.containers)


def _write(
    target: Any, fields: dict[Any, Any], before: dict[Any, Any], translate: Callable[[Any], Any]
) -> dict[Any, Any]:
    """Apply to `target` the changes from `before` to `fields`, and return the new values."""
    new = {key: translate(it) for key, it in fields.items() if before.get(key, _MISSING) is not it}
    removed = before.keys() - fields.keys()
    if isinstance(target, list):
        if new or removed:
            target[:] = map(translate, fields.values())
    elif isinstance(target, dict):
        target.update(new)
        for key in removed:
            target.pop(key, None)
    else:
        for slot, value in new.items():
            slot.__set__(target, value)
        for slot in removed & read_fields(target).keys():
            slot.__delete__(target)
    return new
