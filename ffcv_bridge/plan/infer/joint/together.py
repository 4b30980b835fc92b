"""Inference for one transform that takes several fields at once, as a tuple for each sample."""

from dataclasses import dataclass, replace
from typing import Any

from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.calling.calls import Call
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.calling.joint import Binding, JointCall, make_empty
from ffcv_bridge.errors import PipelineError, describe_exception
from ffcv_bridge.ir.descriptions import Declined
from ffcv_bridge.ir.roles import LISTS, Role
from ffcv_bridge.ir.spec import CPU, OutputFormat, SampleSpec
from ffcv_bridge.plan.actions import CallEach, Candidate
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.entries import Entry
from ffcv_bridge.plan.graph import Step, make_step
from ffcv_bridge.plan.infer.candidates import convert_spec, list_candidates
from ffcv_bridge.plan.infer.choosing import probe_candidate
from ffcv_bridge.plan.probing import SAMPLES
from ffcv_bridge.runtime.tasks.joint import Pluck, Zip

_RAGGED = OutputFormat("tensor", is_foreign=True, is_guessed=True, is_ragged=True)


@dataclass
class JointField:
    """One member of a `Joint`, on its way through the parts of the transform."""

    entry: Entry  # Of the current part.
    role: Role
    step: Step  # The last so far.


def infer_together(context: Context, members: list[JointField]) -> None:
    """Move each field on by one part of the transform. The first is an image."""
    entry = members[0].entry
    try:
        find_adapter(entry.transform).check_roles(entry.transform, {each.role for each in members})
    except Declined as declined:
        raise PipelineError(f"{entry.site} cannot be in this Joint: {declined}.") from None
    call, candidates, results = _try(context, members)
    columns = map(list, zip(*results, strict=True))
    fields = tuple(map(_infer_field, members, candidates, columns))
    spec = _describe_tuple(members)
    zipped = make_step(entry, [it.step for it in members], Zip(), spec, _zip_probes(members).copy)
    as_is = Candidate(Conversion(), spec, is_as_is=True)
    action = CallEach(Call(call, Conversion()), as_is, fields=fields)
    rows = tuple(replace(field.rows[0], device=spec.device) for field in fields)
    tuples = Step(entry, (zipped,), action, spec, rows, results.copy)
    for number, (member, field) in enumerate(zip(members, fields, strict=True)):
        member.step = replace(field, inputs=(tuples,), action=Pluck(number), rows=())


def _infer_field(member: JointField, candidate: Candidate, results: list[Any]) -> Step:
    """The step that would do this field's share of the work alone."""
    action = CallEach(Call(member.entry.transform, candidate.conversion), candidate)
    spec = _observe(member, candidate, results[0])
    return make_step(member.entry, [member.step], action, spec, results.copy, candidate.describe())


def _try(
    context: Context, members: list[JointField]
) -> tuple[JointCall, tuple[Candidate, ...], list[Any]]:
    """Return the first way of calling that suits any trial sample, and what that returned."""
    entry, errors = members[0].entry, []
    samples = _zip_probes(members)
    as_is = Candidate(Conversion(), _describe_tuple(members), is_as_is=True)
    for candidates in zip(*map(_list_candidates, members), strict=False):
        call = JointCall(entry.transform, list(map(_bind, members, candidates)))
        outcome = probe_candidate(context, replace(entry, transform=call), as_is, samples)
        if results := outcome.results:
            return call, candidates, [results[number % len(results)] for number in range(SAMPLES)]
        errors += [outcome.error] if outcome.error else []
    fields = ", ".join(repr(member.entry.field) for member in members)
    cause = describe_exception(errors[0]) if errors else "it takes no form of them"
    raise PipelineError(
        f"{entry.site} fails on the first samples of {fields}: {cause}. "
        "Check its settings, and what those fields hold."
    ) from next(iter(errors), None)


def _zip_probes(members: list[JointField]) -> list[tuple[Any, ...]]:
    return list(zip(*(member.step.probe for member in members), strict=True))


def _list_candidates(member: JointField) -> list[Candidate]:
    """Only images have a choice. The others repeat their one offer."""
    spec, adapter = member.step.spec, find_joint_adapter(member.entry.transform)
    if member.role in LISTS:
        return [Candidate(Conversion(), spec)] * SAMPLES
    if member.role == "mask":
        candidate = convert_spec(spec, adapter.mask_kind or "numpy", False, False)
        return [replace(candidate, is_mask=True)] * SAMPLES if candidate else []
    return list_candidates(member.entry, spec)


def _bind(member: JointField, candidate: Candidate) -> Binding:
    field, role = member.entry.field, member.role
    if role in LISTS:
        return Binding(field, role, Conversion(), empty=make_empty(role, member.step.probe))
    is_flat = role == "mask" and member.step.spec.output.is_flat and candidate.spec.channels == 1
    return Binding(field, role, replace(candidate.conversion, flattens=is_flat))


def _describe_tuple(members: list[JointField]) -> SampleSpec:
    devices = [member.step.spec.device for member in members]
    return SampleSpec(
        None, None, (), None, OutputFormat(), next((it for it in devices if it != CPU), CPU)
    )


def _observe(member: JointField, candidate: Candidate, result: Any) -> SampleSpec:
    if member.role in LISTS:
        return replace(SampleSpec.observe(result, None, _RAGGED), layout=None, is_foreign=True)
    before = member.step.spec
    after = before.observe_result(candidate.spec, result)
    keeps_axes = before.output.is_flat or candidate.spec.kind == "tensor"
    if member.role == "mask" and after.kind == "tensor" and keeps_axes:
        output = replace(before.output, kind="tensor", is_foreign=True)
        return replace(after, layout="chw", output=output)
    return after
