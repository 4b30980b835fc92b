"""Reads a transform, and all that is inside it, into descriptions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE, Declined, InputSpec, name_transform
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.ir.descriptions import Choice, LookUpTable, Reading
from ffcv_bridge.ir.roles import Role


def read_transform(transform: Any, given: InputSpec) -> Reading:
    """Say exactly what `transform` does to such an image, or raise `Declined`."""
    adapter = find_adapter(transform)
    if (members := adapter.split(transform)) is not None:
        return _read_members(transform, members, given)
    if (choice := find_choice(transform)) is not None:
        options = tuple(_read_members(transform, option, given) for option in choice.options)
        return (replace(choice, options=options),)
    if given.is_mask and "mask" not in adapter.list_changed(transform):
        return ()
    return adapter.read(transform, given)


def list_changed(transform: Any) -> frozenset[Role]:
    """All that `transform`, or anything inside it, may change."""
    leaves = [part for part in list_parts(transform) if not _list_members(part)]
    return frozenset().union(*(find_adapter(each).list_changed(each) for each in leaves))


def find_choice(transform: Any) -> Choice | None:
    """The draw among its members, if that is all that it makes, and its settings are sound."""
    try:
        choice = find_adapter(transform).choose(transform)
    except (Declined, *UNEXPECTED_RELEASE):
        return None
    if choice is None or len(choice.weights) != len(choice.options):
        return None
    possible = sum(weight > 0 for weight in choice.weights)
    return choice if possible >= (1 if choice.replace else max(choice.count, 1)) else None


def list_parts(transform: Any) -> Iterator[Any]:
    """Yield the members at every depth, each before what holds it, and last `transform`."""
    for member in _list_members(transform):
        yield from list_parts(member)
    yield transform


def _list_members(transform: Any) -> list[Any]:
    choice = find_choice(transform)
    groups = choice.options if choice else [find_adapter(transform).split(transform) or ()]
    return [member for group in groups for member in group]


def _read_members(owner: Any, members: Iterable[Any], given: InputSpec) -> Reading:
    """Each member is one description, so that it has the same draws for an image and its mask."""
    reading: Reading = ()
    for member in members:
        try:
            own = read_transform(member, given)
            if own and isinstance(own[-1], LookUpTable):
                raise Declined("it is compiled only where every sample takes it")
            reading += own if len(own) == 1 else (Choice.evenly([own]),)
        except Declined as declined:
            name = name_transform(member)
            where = "" if name == name_transform(owner) else f"it holds {name}, and "
            raise Declined(f"{where}{declined}") from None
    return reading
