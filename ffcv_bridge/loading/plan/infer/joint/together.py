"""Inference for one transform that takes several fields at once, as a tuple for each sample."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import repeat

from ffcv_bridge.adapters.calling.calls import Call
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.calling.joint import Binding, JointCall, TargetCall, make_empty
from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.roles import FILES, LISTS, Role
from ffcv_bridge.compiler.ir.spec import CPU, OutputFormat, PythonObject, SampleSpec, Tensor
from ffcv_bridge.loading.plan.actions import CallEach, Candidate
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.infer.candidates import (
    convert_spec,
    list_candidates,
    probe_candidate,
    stays_rescaled,
)
from ffcv_bridge.loading.plan.infer.decoding import observe_value
from ffcv_bridge.loading.plan.infer.foreign import list_probe_inputs
from ffcv_bridge.loading.runtime.tasks.joint import Pluck, Zip
from ffcv_bridge.utils.errors import PipelineError, describe_exception

_RAGGED = OutputFormat(Tensor(), is_foreign=True, is_guessed=True, collation="ragged")


@dataclass
class JointField:
    """The state of one field of a `Joint`, as inference moves through the transform's parts."""

    entry: Entry  # For the current part.
    role: Role
    step: Step  # The field's latest step.


def infer_together(context: Context, fields: list[JointField]) -> None:
    """Advance each field by one part of the transform. The first field is an image."""
    entry = fields[0].entry
    try:
        find_adapter(entry.transform).check_roles(entry.transform, {field.role for field in fields})
    except Declined as declined:
        raise PipelineError(f"{entry.site} cannot be in this Joint: {declined}.") from None
    call, candidates, results = _probe_joint(context, fields)
    columns = map(list, zip(*results, strict=True))
    steps = tuple(map(_infer_field, fields, candidates, columns))
    spec = _describe_tuple(fields)
    sources = [field.step for field in fields]
    samples = list(zip(*(source.probe for source in sources), strict=True))
    zipped = make_step(entry, sources, Zip(), spec, samples.copy)
    as_is = Candidate(Conversion(), spec, is_as_is=True)
    action = CallEach(Call(call, Conversion()), as_is, fields=steps)
    rows = tuple(replace(step.rows[0], device=spec.device) for step in steps)
    tuples = Step(entry, (zipped,), action, spec, rows, results.copy)
    for number, (field, step) in enumerate(zip(fields, steps, strict=True)):
        field.step = replace(step, inputs=(tuples,), action=Pluck(number), rows=())


def _infer_field(field: JointField, candidate: Candidate, results: list[object]) -> Step:
    """Return the step that would transform this field on its own."""
    action = CallEach(Call(field.entry.transform, candidate.conversion), candidate)
    spec = _observe(field, candidate, results[0])
    return make_step(field.entry, [field.step], action, spec, results.copy, candidate.describe())


def _probe_joint(
    context: Context, fields: list[JointField]
) -> tuple[JointCall, tuple[Candidate, ...], list[object]]:
    """Return the first call that works on any probe sample, its candidates and its results."""
    entry = fields[0].entry
    errors = []
    samples = list(zip(*(_list_inputs(context, field) for field in fields), strict=True))
    as_is = Candidate(Conversion(), _describe_tuple(fields), is_as_is=True)
    make_call = TargetCall if fields[-1].role == "target" else JointCall
    for candidates in zip(*map(_list_candidates, fields), strict=False):
        bindings = [
            _bind(context, field, candidate, _holds_instances(field, fields))
            for field, candidate in zip(fields, candidates, strict=True)
        ]
        call = make_call(entry.transform, bindings)
        outcome = probe_candidate(context, replace(entry, transform=call), as_is, samples)
        if outcome.results:
            return call, candidates, outcome.probe
        errors += [outcome.error] if outcome.error else []
    if errors and isinstance(errors[0], PipelineError):
        raise PipelineError(f"{entry.site}: {errors[0].problem}", remedy=errors[0].remedy)
    names = ", ".join(repr(field.entry.field) for field in fields)
    cause = describe_exception(errors[0]) if errors else "there is no input type to try"
    raise PipelineError(
        f"{entry.site} fails on the first samples of {names}: {cause}.",
        remedy="Check its settings, and what those fields hold.",
    ) from next(iter(errors), None)


def _list_inputs(context: Context, field: JointField) -> object:
    return list_probe_inputs(context, field.step) if field.role in FILES else field.step.probe


def _list_candidates(field: JointField) -> Iterable[Candidate]:
    """Only images have several candidates. Other fields repeat their single one."""
    spec = field.step.spec
    adapter = find_joint_adapter(field.entry.transform)
    if field.role in LISTS:
        return repeat(Candidate(Conversion(), spec))
    if field.role == "target":
        return repeat(_convert_target(spec))
    if field.role == "mask":
        candidate = convert_spec(spec, adapter.mask_kind, False, False)
        return repeat(replace(candidate, is_mask=True)) if candidate else []
    return list_candidates(field.entry, spec)


def _convert_target(spec: SampleSpec) -> Candidate:
    """A target keeps its type, except that images which we hold as arrays become PIL images."""
    if spec.kind is None or spec.is_kept_object:
        return Candidate(Conversion(), spec)
    is_ours = not (
        spec.maker == "transform" or spec.output.is_guessed or spec.output.kind == "tensor"
    )
    candidate = convert_spec(spec, "pil" if is_ours and spec.fits_pil else spec.kind, False, True)
    assert candidate is not None
    return candidate


def _bind(context: Context, field: JointField, candidate: Candidate, is_stack: bool) -> Binding:
    name = field.entry.field
    role = field.role
    if role in LISTS:
        return Binding(name, role, Conversion(), empty=make_empty(role, field.step.probe))
    before = field.step.spec
    given = candidate.spec
    is_flat = role == "mask" and before.output.axes == "hw" and given.channels == 1
    conversion = replace(candidate.conversion, flattens=is_flat)
    is_rescaled = role == "image" and stays_rescaled(context, field.entry, before, candidate, given)
    return Binding(name, role, conversion, is_rescaled=is_rescaled, is_stack=is_stack)


def _holds_instances(field: JointField, fields: list[JointField]) -> bool:
    """Whether the field holds arrays that have as many channels as their sample has boxes."""
    spec = field.step.spec
    boxes = next((other.step.probe for other in fields if other.role == "boxes"), None)
    may_be_stack = spec.output.is_guessed and spec.output.axes != "hw"
    if field.role != "mask" or boxes is None or not may_be_stack:
        return False
    channels = [mask.shape[0 if spec.layout == "chw" else 2] for mask in field.step.probe]
    try:
        return channels == [len(rows) for rows in boxes]
    except TypeError:  # Malformed boxes, which the call reports.
        return False


def _describe_tuple(fields: list[JointField]) -> SampleSpec:
    devices = [field.step.spec.device for field in fields]
    device = next((place for place in devices if place != CPU), CPU)
    return SampleSpec(PythonObject(device))


def _observe(field: JointField, candidate: Candidate, result: object) -> SampleSpec:
    if field.role in LISTS:
        return replace(SampleSpec.observe(result, None, _RAGGED), layout=None, maker="transform")
    if field.role == "target":
        return observe_value(result)
    before = field.step.spec
    after = before.observe_result(candidate.spec, result)
    keeps_axes = before.output.axes == "hw" or candidate.spec.kind == "tensor"
    if field.role == "mask" and after.kind == "tensor" and keeps_axes:
        output = replace(before.output.as_tensor(), is_foreign=True)
        return replace(after, layout="chw", output=output)
    return after
