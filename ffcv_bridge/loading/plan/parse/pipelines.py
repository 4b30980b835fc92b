"""Builds the graph from each field's list, expanding compositions, views and branches."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ffcv_bridge.adapters.base import CompiledTransform, name_transform
from ffcv_bridge.adapters.calling.calls import DeclaredResult
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.loading.plan.entries import Entry, Options, WrappedTransform, name_operation
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.parse.decoders import choose_decoder
from ffcv_bridge.loading.plan.parse.specs import PipelineSpec, check_step
from ffcv_bridge.loading.steps import Decode, Member, Views
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.ffcv_classes import extends_ffcv
from ffcv_bridge.utils.trees import map_leaves

_DECODERS = "SimpleRGBImageDecoder", "BytesDecoder", "NDArrayDecoder", "BasicDecoder"


@dataclass(frozen=True)
class _End:
    """The last step of a list so far. Views that have no entry yet share a step."""

    step: Step
    view: tuple[int, ...] = ()


def parse(specs: Mapping[str, PipelineSpec], fields: Mapping[str, StoredField]) -> Graph:
    numbers = itertools.count()
    ends: dict[str, Any] = {}
    results: dict[int, list[Any]] = {}  # The ends after each listed item, by its id.
    waiting = dict(specs)
    while waiting:
        name, spec = _pick_ready(waiting, specs, results)
        items = list(waiting.pop(name).transforms)
        if isinstance(spec.source, str):
            stored = fields.get(spec.source)
            decoder = spec.decoder if stored is None else choose_decoder(name, spec, items, stored)
            is_implied = not any(decoder is item for item in (spec.decoder, *spec.transforms))
            last = _End(Step(Entry(name, 0, decoder, stored, next(numbers), is_implied=is_implied)))
            results.setdefault(id(decoder), []).append(last)
        else:
            (last,) = results[id(spec.source)]
        for item in items:
            last = _expand(item, name, last, numbers)
            results.setdefault(id(item), []).append(last)
        ends[name] = last
    return Graph(map_leaves(lambda end: end.step, tuple(ends[name] for name in specs)))


def _pick_ready(
    waiting: Mapping[str, PipelineSpec],
    specs: Mapping[str, PipelineSpec],
    results: Mapping[int, list[object]],
) -> tuple[str, PipelineSpec]:
    listed = [item for spec in specs.values() for item in (spec.decoder, *spec.transforms)]
    for name, spec in waiting.items():
        if isinstance(spec.source, str):
            return name, spec
        uses = sum(item is spec.source for item in listed if item is not None)
        if uses != 1 or spec.decoder is not None:
            raise PipelineError(
                f"Field {name!r} branches from {name_transform(spec.source)}, which appears {uses} "
                "times in the pipelines.",
                remedy="A branch has no decoder, and its source is a field's name or a step that "
                "appears exactly once.",
            )
        if id(spec.source) in results:
            return name, spec
    raise PipelineError(
        f"Fields {list(waiting)} branch from each other.", remedy="Start one from a field."
    )


def _expand(
    item: object, name: str, ends: object, numbers: Iterator[int], compile: bool = True
) -> Any:
    """Add a step for `item`, or for each child of a plain composition, after each of `ends`.

    `ends` is an `_End` or, after `Views`, a tuple of ends. Returns the new ones.
    """
    for transform, options, follows in take_apart(item, Options(compile=compile)):
        ends = map_leaves(partial(_extend, transform, options, follows, name, numbers), ends)
    return ends


def _extend(
    transform: object, options: Options, follows: bool, name: str, numbers: Iterator[int], end: _End
) -> Any:
    if isinstance(transform, Views):
        branches = []
        for number, view in enumerate(transform.views):
            ends = _End(end.step, (*end.view, number))
            for item in view if isinstance(view, list | tuple) else [view]:
                ends = _expand(item, name, ends, numbers, options.compile)
            branches.append(ends)
        return tuple(branches)
    before = end.step.entry
    role = before.transform.role if isinstance(before.transform, Member) else before.after_role
    position = before.position + 1
    stored = before.stored
    entry = Entry(
        name, position, transform, stored, next(numbers), options, follows, end.view, role
    )
    check_step(transform, entry.site)
    is_decoder = isinstance(transform, Decode) or extends_ffcv(type(transform), *_DECODERS)
    if is_decoder and stored is not None:
        custom = stored.format.custom
        default = custom.get_decoder_class().__name__ if custom else stored.format.decoder_name
        raise PipelineError(
            f"{entry.site} is a decoder out of place.",
            remedy=f"A list has one at most, first, and for this field it is a {default} or "
            "Decode.",
        )
    return _End(Step(entry, (end.step,)), end.view)


def unwrap(item: object, options: Options) -> tuple[Any, Options]:
    """Return the transform that `wrap` got, and its options. An outer `compile=False` wins."""
    if not isinstance(item, WrappedTransform):
        return item, options
    return item.transform, replace(item.options, compile=item.options.compile & options.compile)


def take_apart(item: object, options: Options) -> Iterator[tuple[Any, Options, bool]]:
    """Yield each transform in a plain composition, its options, and whether it follows another."""
    item, options = unwrap(item, options)
    if isinstance(item, CompiledTransform):  # The loader compiles it itself, and keys its draws.
        item = item.__wrapped__
    if name_operation(item) == "ModuleWrapper":
        item = item.module
    children = None if options.unit in ("batch", "list") else find_adapter(item).split(item)
    if not children:
        yield item, options, False
        return
    if not isinstance(item, torch.nn.Sequential):  # A library's composition is written for samples.
        options = replace(options, unit="sample")
    for number, child in enumerate(children):
        own = replace(
            options,
            input=options.input if number == 0 else None,
            declared=options.declared if number == len(children) - 1 else DeclaredResult(),
        )
        for inner, (transform, inner_options, follows) in enumerate(take_apart(child, own)):
            yield transform, inner_options, follows if inner else number > 0
