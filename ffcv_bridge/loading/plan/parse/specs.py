"""Validates and copies the user's `pipelines`, once for each loader."""

import difflib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.loading.plan.entries import Implied, is_operation
from ffcv_bridge.loading.steps import Decode, Joint, Member, Views
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.ffcv_classes import extends_ffcv


@dataclass
class PipelineSpec:
    """The steps of one output, with the attributes of FFCV's class of this name."""

    source: Any  # The name of a field, or the step to branch from.
    decoder: object
    transforms: list[object]


def list_specs(
    pipelines: object,
    fields: Mapping[str, StoredField],
    device: torch.device | str | int | None = None,
) -> dict[str, PipelineSpec]:
    """Return a new `PipelineSpec` for each output, in FFCV's order."""
    if not isinstance(pipelines, Mapping):
        raise PipelineError(
            f"pipelines is a {type(pipelines).__name__}.",
            remedy=f"Pass a dict with a list of steps for each field, out of {list(fields)}.",
        )
    specs = {}
    for name in [*fields, *(name for name in pipelines if name not in fields)]:
        given = pipelines.get(name, [])
        if isinstance(given, PipelineSpec) or extends_ffcv(type(given), "PipelineSpec"):
            specs[name] = PipelineSpec(given.source, given.decoder, list(given.transforms))
        elif given is not None:
            is_list = isinstance(given, Sequence) and not isinstance(given, str)
            specs[name] = PipelineSpec(name, None, list(given) if is_list else [given])
    for name, spec in specs.items():
        if isinstance(spec.source, str) and spec.source not in fields:
            near = difflib.get_close_matches(spec.source, fields, 1)
            raise PipelineError(
                f"Field {spec.source!r} is not in the dataset, whose fields are {list(fields)}.",
                remedy=f"Did you mean {near[0]!r}?" if near else "Use one of those names.",
            )
        if isinstance(spec.source, str) and spec.decoder is None and not spec.transforms:
            spec.transforms.append(Implied("ToTensor"))
        if device is not None:
            spec.transforms.append(Implied("ToDevice", device))
        for position, item in enumerate(spec.transforms):
            check_step(item, f"Field {name!r}, entry {position} of its list")
    return specs


def check_step(item: object, site: str) -> None:
    if inspect.isclass(item) and item.__module__ != "builtins":  # `list` and `int` convert.
        name = item.__name__
        found = f"the class {name}"
        remedy = f"Pass an instance of it: {name}(...)."
    elif isinstance(item, list | tuple):
        found = "a list"
        remedy = "Unpack it with *, or put it in a Compose."
    elif isinstance(item, Joint):
        found = "a Joint"
        remedy = "List one of its members there, such as .image."
    elif not (callable(item) or is_operation(item) or isinstance(item, Views | Member | Decode)):
        found = f"{item!r:.60}, which cannot be called"
        remedy = "Pass a transform, a function or an FFCV operation."
    else:
        return
    raise PipelineError(f"{site} is {found}.", remedy=remedy)
