"""Links the nodes of all fields, with their compositions, views and branches."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from ffcv.fields import decoders
from ffcv.fields.basics import BasicDecoder
from ffcv.transforms import ModuleWrapper

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.calling.calls import DeclaredResult
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.decode import Decode
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.plan.entries import End, Entry, Forest, Marked, Options
from ffcv_bridge.plan.parse.decoders import read_decoder
from ffcv_bridge.plan.parse.specs import check_step
from ffcv_bridge.trees import map_leaves
from ffcv_bridge.views import Views

_DECODERS = (
    decoders.SimpleRGBImageDecoder,
    decoders.BytesDecoder,
    decoders.NDArrayDecoder,
    BasicDecoder,
)


def read(specs: Mapping[str, Any], fields: Mapping[str, StoredField]) -> Forest:
    entries: list[Entry] = []
    ends: dict[str, Any] = {}
    results: dict[int, list[Any]] = {}  # By the id of what the user listed.
    waiting = dict(specs)
    while waiting:
        name, spec = _pick_ready(waiting, specs, results)
        steps = list(waiting.pop(name).transforms)
        if isinstance(spec.source, str):
            entries.append(read_decoder(name, spec, steps, fields[spec.source]))
            last = End(entries[-1])
            results.setdefault(id(entries[-1].transform), []).append(last)
        else:
            (last,) = results[id(spec.source)]
        for step in steps:
            last = expand(step, name, last, entries)
            results.setdefault(id(step), []).append(last)
        ends[name] = last
    return Forest(entries, tuple(ends[name] for name in specs))


def _pick_ready(
    waiting: Mapping[str, Any], specs: Mapping[str, Any], results: Mapping[int, list[Any]]
) -> tuple[str, Any]:
    listed = [step for spec in specs.values() for step in (spec.decoder, *spec.transforms)]
    for name, spec in waiting.items():
        if isinstance(spec.source, str):
            return name, spec
        uses = sum(step is spec.source for step in listed if step is not None)
        if uses != 1 or spec.decoder is not None:
            raise PipelineError(
                f"Field {name!r} branches from {name_transform(spec.source)}, which stands {uses} "
                "times in the pipelines. A branch has no decoder, and its source is a field's name "
                "or a step that stands exactly once."
            )
        if id(spec.source) in results:
            return name, spec
    raise PipelineError(f"Fields {list(waiting)} branch from each other. Start one from a field.")


def expand(step: Any, name: str, ends: Any, entries: list[Entry], compile: bool = True) -> Any:
    """Add a node for `step`, or for each member of a plain composition, after each of `ends`.

    `ends` is an `End` or, after `Views`, a tuple of ends. Returns the new ones.
    """
    for transform, options, follows_member in take_apart(step, Options(compile=compile)):
        ends = map_leaves(partial(_extend, transform, options, follows_member, name, entries), ends)
    return ends


def _extend(
    transform: Any, options: Options, follows: bool, name: str, entries: list[Entry], end: End
) -> Any:
    if isinstance(transform, Views):
        branches = []
        for number, view in enumerate(transform.views):
            ends = End(end.entry, (*end.view, number))
            for step in view if isinstance(view, list | tuple) else [view]:
                ends = expand(step, name, ends, entries, options.compile)
            branches.append(ends)
        return tuple(branches)
    parent = end.entry
    entry = Entry(
        name, parent.position + 1, transform, parent, parent.stored, options, follows, end.view
    )
    check_step(transform, entry.site)
    if isinstance(transform, (*_DECODERS, Decode)) and entry.stored is not None:
        raise PipelineError(
            f"{entry.site} is a decoder out of place. A list has one at most, first, and "
            f"for this field it is a {entry.stored.handler.get_decoder_class().__name__}"
            + (" or Decode." if entry.stored.holds_bytes else ".")
        )
    entries.append(entry)
    return End(entry, end.view)


def unwrap(step: Any, options: Options) -> tuple[Any, Options]:
    """Return what `wrap` was given, with its keywords. An outer `compile=False` still holds."""
    if not isinstance(step, Marked):
        return step, options
    return step.transform, replace(step.options, compile=step.options.compile & options.compile)


def take_apart(step: Any, options: Options) -> Iterator[tuple[Any, Options, bool]]:
    step, options = unwrap(step, options)
    if type(step) is ModuleWrapper:
        step = step.module
    members = None if options.per_sample is False else find_adapter(step).split(step)
    if not members:
        yield step, options, False
        return
    if not isinstance(step, torch.nn.Sequential):  # A library's composition is written for samples.
        options = replace(options, per_sample=True)
    for number, member in enumerate(members):
        own = replace(
            options,
            input=options.input if number == 0 else None,
            declared=options.declared if number == len(members) - 1 else DeclaredResult(),
        )
        for inner, (transform, inner_options, follows) in enumerate(take_apart(member, own)):
            yield transform, inner_options, follows if inner else number > 0
