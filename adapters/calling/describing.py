"""Builds the reading of a transform, including its children, for a given input spec."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.adapters.calling.calls import isolate
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.calling.joint import OnMask
from ffcv_bridge.adapters.compositions import find_choice, list_children
from ffcv_bridge.adapters.registration import EQUIVALENTS
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import NATURAL_LAYOUT, find_kind, to_hwc_tensor
from ffcv_bridge.compiler.ir.spec import InputSpec, OutputFormat, SampleSpec
from ffcv_bridge.utils.errors import PipelineError, describe_exception


@dataclass(frozen=True)
class Described:
    """A transform with its reading. The parity check walks the tree of `children`."""

    transform: Any
    given: InputSpec
    reading: d.Reading
    result: InputSpec
    children: tuple["Described", ...] = ()  # Of a composition; or a registered class's equivalent.

    @property
    def is_registered(self) -> bool:
        return type(self.transform) in EQUIVALENTS

    @property
    def is_pointwise(self) -> bool:
        """Whether this is a deterministic library transform that maps each value independently."""
        return d.is_table(self.reading) and not self.children

    def walk(self) -> Iterator["Described"]:
        """Yield all nodes in post-order: each descendant before its parent, and this node last."""
        for child in self.children:
            yield from child.walk()
        yield self


def is_simple(transform: object) -> bool:
    """Whether the transform has neither children nor a registered equivalent to describe."""
    return type(transform) not in EQUIVALENTS and not list_children(transform)


def describe(transform: object, given: InputSpec, expanded: tuple[type, ...] = ()) -> Described:
    """Describe exactly what `transform` does to an image of spec `given`, or raise `Declined`.

    `expanded` lists the registered classes whose equivalents contain this transform.
    """
    if type(transform) in EQUIVALENTS:
        return _describe_registered(transform, given, expanded)
    adapter = find_adapter(transform)
    if (children := adapter.split(transform)) is not None:
        return _describe_sequence(transform, children, given, expanded)
    if (choice := find_choice(transform)) is not None:
        options = [
            _describe_sequence(transform, option, given, expanded) for option in choice.options
        ]
        results = {option.result for option in options} | ({given} if choice.count != 1 else set())
        if len(results) > 1:
            raise d.Declined("only some of its draws change the type or the number of channels")
        choice = replace(choice, options=tuple(option.reading for option in options))
        parts = tuple(child for option in options for child in option.children)
        return Described(transform, given, (choice,), results.pop(), parts)
    if given.is_mask and "mask" not in adapter.list_changed(transform):
        return Described(transform, given, (), given)
    reading = adapter.read(transform, given)
    match reading:
        case [d.LookUpTable(function=None) as table]:
            return _describe_table(transform, table, given)
    result = given._replace(channels=d.count_channels(reading, given.channels))
    return Described(transform, given, reading, result)


def _describe_sequence(
    owner: object, children: Iterable[object], given: InputSpec, expanded: tuple[type, ...]
) -> Described:
    """Each child becomes one description, so that an image and its mask get the same salts."""
    parts = []
    result = given
    for child in children:
        try:
            parts.append(describe(child, result, expanded))
        except d.Declined as declined:
            name = name_transform(child)
            where = "" if name == name_transform(owner) else f"it contains {name}, and "
            raise d.Declined(f"{where}{declined}") from None
        result = parts[-1].result
    readings = (part.reading for part in parts)
    reading = tuple(own[0] if len(own) == 1 else d.Choice.evenly([own]) for own in readings)
    return Described(owner, given, reading, result, tuple(parts))


def _describe_registered(
    transform: object, given: InputSpec, expanded: tuple[type, ...]
) -> Described:
    cls = type(transform)
    if cls in expanded:
        raise d.Declined("its registered equivalent leads back to its own class")
    try:
        equivalent = EQUIVALENTS[cls](transform)
    except Exception as error:
        raise PipelineError(
            f"The function that is registered for {cls.__name__} raised "
            f"{describe_exception(error)}.",
            remedy="Have it return a library transform, or None.",
        ) from error
    if equivalent is None:
        raise d.Declined("its registered function returned None")
    # A class that takes PIL images may be equivalent to a transform of arrays, and vice versa.
    kinds = find_adapter(equivalent).list_kinds(equivalent) or (given.kind,)
    own = given if given.kind in kinds else given._replace(kind=kinds[0])
    try:
        inner = describe(equivalent, own, (*expanded, cls))
    except d.Declined as declined:
        raise d.Declined(
            f"it is registered as {name_transform(equivalent)}, and {declined}"
        ) from None
    result = (
        inner.result._replace(kind=given.kind) if inner.result.kind == own.kind else inner.result
    )
    return Described(transform, given, inner.reading, result, (inner,))


def _describe_table(transform: object, table: d.LookUpTable, given: InputSpec) -> Described:
    """Use the transform itself as the table's function, and probe it for its result's spec."""
    own = OnMask(isolate(transform)) if given.is_mask else isolate(transform)
    convert = Conversion(given.kind, "hwc", None, given.tensor_class)

    def call(make_image: Callable[[], torch.Tensor]) -> Any:
        try:
            return find_adapter(own).call(own, convert(make_image()))
        except Exception as error:
            raise d.Declined(f"it raises {describe_exception(error)}") from None

    black = call(lambda: torch.zeros(1, 256, given.channels, dtype=getattr(torch, given.dtype)))
    result = SampleSpec.observe(black, NATURAL_LAYOUT.get(find_kind(black)), OutputFormat())
    if result.kind is None or result.pil_mode not in (None, "L", "RGB"):
        raise d.Declined(f"its result is a {result}")
    table = replace(table, function=lambda image: to_hwc_tensor(call(image.clone)))
    result_spec = result.as_input(given.is_mask)._replace(channels=given.channels)
    return Described(transform, given, (table,), result_spec)
