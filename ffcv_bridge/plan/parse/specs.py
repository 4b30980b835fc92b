"""Checks the user's `pipelines`, and copies them, once for each loader."""

import difflib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from ffcv.pipeline import PipelineSpec
from ffcv.pipeline.operation import Operation
from ffcv.transforms import ToTensor

from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.decode import Decode
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.joint import Joint, Member
from ffcv_bridge.views import Views


def list_specs(pipelines: Any, fields: Mapping[str, StoredField]) -> dict[str, Any]:
    """Return a `PipelineSpec` of our own for each output, in FFCV's order."""
    if not isinstance(pipelines, Mapping):
        raise PipelineError(
            f"pipelines is a {type(pipelines).__name__}. "
            f"Pass a dict with a list of steps for each field, out of {list(fields)}."
        )
    specs = {}
    for name in [*fields, *(name for name in pipelines if name not in fields)]:
        given = pipelines.get(name, [])
        if isinstance(given, PipelineSpec):
            specs[name] = PipelineSpec(given.source, given.decoder, list(given.transforms))
        elif given is not None:
            is_list = isinstance(given, Sequence) and not isinstance(given, str)
            specs[name] = PipelineSpec(name, None, list(given) if is_list else [given])
    for name, spec in specs.items():
        if isinstance(spec.source, str) and spec.source not in fields:
            near = difflib.get_close_matches(spec.source, fields, 1)
            raise PipelineError(
                f"Field {spec.source!r} is not in the dataset, whose fields are {list(fields)}. "
                + (f"Did you mean {near[0]!r}?" if near else "Use one of those names.")
            )
        if spec.default_pipeline:
            spec.transforms.append(ToTensor())
        for position, step in enumerate(spec.transforms):
            check_step(step, f"Field {name!r}, entry {position} of its list")
    return specs


def check_step(step: Any, site: str) -> None:
    if inspect.isclass(step):
        name = step.__name__
        raise PipelineError(f"{site} is the class {name}. Pass an instance of it: {name}(...).")
    if isinstance(step, list | tuple):
        raise PipelineError(f"{site} is a list. Unpack it with *, or put it in a Compose.")
    if isinstance(step, Joint):
        raise PipelineError(f"{site} is a Joint. List one of its members there, such as .image.")
    if not (callable(step) or isinstance(step, Operation | Views | Member | Decode)):
        raise PipelineError(
            f"{site} is {step!r:.60}, which cannot be called. "
            "Pass a transform, a function or an FFCV operation."
        )
