"""Splits a `Joint`'s transform into parts, and says which fields each part gets."""

from collections.abc import Set
from typing import Any, NamedTuple

from ffcv_bridge.adapters.base import copy_with
from ffcv_bridge.adapters.compositions import find_choice, list_changed, list_children
from ffcv_bridge.adapters.first_readers import had_first_reader
from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.calling.describing import describe
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.roles import EVERYTHING, IMAGE, LISTS, POINTS, Role
from ffcv_bridge.ir.samples import name_dtype
from ffcv_bridge.ir.spec import InputSpec, SampleSpec
from ffcv_bridge.plan.entries import Options
from ffcv_bridge.plan.parse.pipelines import take_apart


class Part(NamedTuple):
    transform: Any
    options: Options
    roles: frozenset[Role] = EVERYTHING  # Of the fields that it gets.
    place: tuple[int, ...] = (0,)  # Salts its draws.


def list_parts(transform: Any, roles: Set[Role], options: Options, image: SampleSpec) -> list[Part]:
    if "target" in roles:  # Any child may change it, as it can hold images.
        return [Part(transform, options)]
    if roles & POINTS:
        return _peel(transform, options, image)
    return [
        Part(child, own, list_changed(child), (number,))
        for number, (child, own, _) in enumerate(take_apart(transform, options))
    ]


def _peel(transform: Any, options: Options, image: SampleSpec) -> list[Part]:
    """Split off the leading and trailing children that are compilable and do not change boxes.

    The rest stay in one composition, which keeps track of the boxes' format and areas. Parts are
    numbered as if only the children in `first_readers` were split off. Any others get a place below
    the composition's number, so that new readers renumber nothing.
    """
    children = list(find_adapter(transform).split_with_points(transform) or ())
    if not (children and hasattr(transform, "transforms")):
        return [Part(transform, options)]
    children = _postpone_conversions(children)
    staying = [place for place, child in enumerate(children) if not _is_numbered(child)] or [0]
    first, end = staying[0], staying[-1] + 1
    start, stop = _narrow(children, first, end, image) if options.compile else (first, end)
    places: list[tuple[int, ...]] = [(number,) for number in range(first + 1 + len(children) - end)]
    places[first : first + 1] = [(first, inner) for inner in range(end - first)]
    parts = [
        Part(child, options, list_changed(child), place)
        for child, place in zip(children, places, strict=True)
    ]
    rest = copy_with(transform, transforms=children[start:stop])
    parts[start:stop] = [Part(rest, options, place=(first,))]
    return parts


def _narrow(children: list[Any], start: int, stop: int, image: SampleSpec) -> tuple[int, int]:
    """Return the smallest part of `children[start:stop]` that must stay in the library.

    The library draws for all of them from one stream. So a leading child can go only if none of
    those that stay draws, as they would otherwise get other numbers.
    """
    readings = _read_in_turn(children[:stop], image)

    def can_go(place: int) -> bool:
        return readings[place] is not None and not list_changed(children[place]) & LISTS

    def may_draw(place: int) -> bool:
        if (reading := readings[place]) is None:
            return not find_adapter(children[place]).passes_over_images(children[place])
        return d.draws(reading)

    while stop - start > 1 and can_go(stop - 1):
        stop -= 1
    first = next((place for place in range(start, stop) if not can_go(place)), stop - 1)
    return start if any(map(may_draw, range(first, stop))) else first, stop


def _read_in_turn(children: list[Any], image: SampleSpec) -> list[d.Reading | None]:
    """Return each child's reading, or None. One without a reading is taken to keep the dtype."""
    if image.kind is None:
        return [None] * len(children)
    kind = find_joint_adapter(children[0]).mask_kind
    given = InputSpec(kind, name_dtype(image.dtype), image.channels)
    readings: list[d.Reading | None] = []
    for child in children:
        try:
            described = describe(child, given)
        except d.Declined:
            readings.append(None)
        else:
            readings.append(described.reading)
            given = described.result
    return readings


def _postpone_conversions(children: list[Any]) -> list[Any]:
    """Move the last conversions of the image behind steps that only tidy up boxes, to peel them.

    None of those steps draws, and all others keep their positions, so no result changes.
    """
    tidying: list[Any] = []
    conversions: list[Any] = []
    for child in reversed(children):
        if find_adapter(child).passes_over_images(child):
            tidying.insert(0, child)
        elif _is_conversion(child):
            conversions.insert(0, child)
        else:
            break
    return [*children[: len(children) - len(tidying) - len(conversions)], *tidying, *conversions]


def _is_conversion(child: Any) -> bool:
    if list_children(child) or list_changed(child) != IMAGE or not _is_numbered(child):
        return False
    given = InputSpec(find_joint_adapter(child).mask_kind)
    return d.is_table(find_adapter(child).read(child, given))


def _is_numbered(child: Any) -> bool:
    """Whether the child counts as a part of its own, if it is at either end of the composition."""
    given = InputSpec(find_joint_adapter(child).mask_kind)
    return _has_first_readers(child, given) and not list_changed(child) & LISTS


def _has_first_readers(transform: Any, given: InputSpec, is_nested: bool = False) -> bool:
    """Whether `first_readers` cover the transform. A nested look-up table does not count."""
    if not had_first_reader(transform):
        return False
    adapter = find_adapter(transform)
    if find_choice(transform) or adapter.split(transform) is not None:
        return all(_has_first_readers(child, given, True) for child in list_children(transform))
    try:
        reading = adapter.read(transform, given)
    except d.Declined:
        return False
    return not (is_nested and reading and isinstance(reading[-1], d.LookUpTable))
