"""Inference for one transform that takes several fields at once.

Where kernels can do it for all of them, each field has a program of its own. As those have the same
salt and the same choices, they make the same draws. Otherwise the fields travel to the library as
one tuple for each sample.
"""

from dataclasses import dataclass, replace
from typing import Any

from ffcv_bridge.adapters.base import Declined
from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.calling.calls import Call, isolate
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.calling.joint import Binding, JointCall, OnMask, make_empty
from ffcv_bridge.errors import PipelineError, describe_exception
from ffcv_bridge.ir.descriptions import is_table
from ffcv_bridge.ir.roles import LISTS, Role
from ffcv_bridge.ir.samples import NATURAL_LAYOUT
from ffcv_bridge.ir.spec import CPU, OutputFormat, SampleSpec
from ffcv_bridge.plan.entries import Entry
from ffcv_bridge.plan.fuse import is_sure_to_compile
from ffcv_bridge.plan.graph import EachSample, Ready, Step
from ffcv_bridge.plan.infer.candidates import Candidate, convert_spec, list_candidates
from ffcv_bridge.plan.infer.choosing import Outcome, probe_candidate
from ffcv_bridge.plan.infer.conversions import Draft
from ffcv_bridge.plan.infer.foreign import describe
from ffcv_bridge.plan.probing import SAMPLES
from ffcv_bridge.plan.select.parity import check_reading
from ffcv_bridge.runtime.tasks.joint import Pluck, Zip

_RAGGED = OutputFormat("tensor", is_foreign=True, is_guessed=True, is_ragged=True)


@dataclass
class JointField:
    """One member of a `Joint`, on its way through the parts of the transform."""

    entry: Entry  # Of the current part.
    role: Role
    step: Step  # The last so far.


@dataclass(frozen=True)
class _Outcome:
    """What a trial made of one strand."""

    candidate: Candidate
    results: list[Any]
    spec: SampleSpec


def infer_together(draft: Draft, members: list[JointField]) -> None:
    """Move each strand on by one part. The first is an image."""
    entry = members[0].entry
    try:
        find_adapter(entry.transform).check_roles(entry.transform, {each.role for each in members})
    except Declined as declined:
        raise PipelineError(f"{entry.site} cannot be in this Joint: {declined}.") from None
    call, candidates, results = _try(draft, members)
    outcomes = [
        _Outcome(candidate, list(own), _observe(member, candidate, own[0]))
        for member, candidate, own in zip(
            members, candidates, zip(*results, strict=True), strict=True
        )
    ]
    try:
        if not entry.options.compile:
            raise Declined("compile=False")
        steps = _compile(draft, members, outcomes)
        draft.steps += steps
    except Declined as declined:
        steps = _call_library(draft, members, outcomes, call, str(declined), results)
    for member, step in zip(members, steps, strict=True):
        member.step = step


def _try(
    draft: Draft, members: list[JointField]
) -> tuple[JointCall, tuple[Candidate, ...], list[Any]]:
    """Return the first way of calling that suits any trial sample, and what that returned."""
    entry, errors = members[0].entry, []
    samples = _zip_trials(members)
    as_is = Candidate(Conversion(), _describe_tuple(members), is_as_is=True)
    for candidates in zip(*map(_list_candidates, members), strict=False):
        call = JointCall(entry.transform, list(map(_bind, members, candidates)))
        outcome = probe_candidate(draft.context, replace(entry, transform=call), as_is, samples)
        if results := outcome.results:
            return call, candidates, [results[number % len(results)] for number in range(SAMPLES)]
        errors += [outcome.error] if outcome.error else []
    fields = ", ".join(repr(member.entry.field) for member in members)
    cause = describe_exception(errors[0]) if errors else "it takes no form of them"
    raise PipelineError(
        f"{entry.site} fails on the first samples of {fields}: {cause}. "
        "Check its settings, and what those fields hold."
    ) from next(iter(errors), None)


def _zip_trials(members: list[JointField]) -> list[tuple[Any, ...]]:
    return list(zip(*(member.step.probe for member in members), strict=True))


def _list_candidates(member: JointField) -> list[Candidate]:
    """Only images have a choice. The others repeat their one offer."""
    spec, adapter = member.step.spec, find_joint_adapter(member.entry.transform)
    if member.role in LISTS:
        return [Candidate(Conversion(), spec)] * SAMPLES
    if member.role == "mask":
        candidate = convert_spec(spec, adapter.mask_kind or "numpy", False, False)
        return (
            [replace(candidate, spec=replace(candidate.spec, is_mask=True))] * SAMPLES
            if candidate
            else []
        )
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


def _compile(draft: Draft, members: list[JointField], outcomes: list[_Outcome]) -> list[Step]:
    """Return a step for each strand, or raise `Declined`."""
    if any(member.role in LISTS for member in members):
        raise Declined("boxes and keypoints are moved by their library")
    steps = []
    for member, outcome in zip(members, outcomes, strict=True):
        entry, candidate, after = member.entry, outcome.candidate, outcome.spec
        reading = describe(entry, Outcome(candidate, outcome.results, None))
        if candidate.spec.device != CPU or after.layout != NATURAL_LAYOUT.get(after.kind):
            raise Declined(f"field {entry.field!r} is a {after}")
        transform = isolate(entry.transform)
        transform = OnMask(transform) if candidate.spec.is_mask else transform
        action = EachSample(
            Call(transform, candidate.conversion, draws=False), False, reading, None
        )
        make_probe = outcome.results.copy
        steps.append(Step(entry, member.step, action, after, make_probe, candidate.describe()))
        # In Python it would draw from another stream than its partners' kernels do.
        if not (is_table(reading) or is_sure_to_compile(steps[-1])):
            raise Declined(f"field {entry.field!r} is a {member.step.spec}")
        check_reading(draft.context, entry.transform, candidate.spec)
    return steps


def _call_library(
    draft: Draft,
    members: list[JointField],
    outcomes: list[_Outcome],
    call: JointCall,
    reason: str,
    results: list[Any],
) -> list[Step]:
    entry, spec = members[0].entry, _describe_tuple(members)
    source = _resume_tuples(draft, members)
    if source is None:
        source = draft.add(entry, members[0].step, Ready(Zip()), spec, _zip_trials(members).copy)
        source.others = tuple(member.step for member in members[1:])
    action = EachSample(Call(call, Conversion()), True, None, reason)
    givens = [outcome.candidate.describe() for outcome in outcomes]
    tuples = draft.add(entry, source, action, spec, results.copy, givens[0])
    tuples.partners = tuple(zip([member.entry for member in members], givens, strict=True))[1:]
    return [
        draft.add(member.entry, tuples, Ready(Pluck(number)), outcome.spec, outcome.results.copy)
        for number, (member, outcome) in enumerate(zip(members, outcomes, strict=True))
    ]


def _resume_tuples(draft: Draft, members: list[JointField]) -> Step | None:
    """If the strands have only just been parted, take that back, and save a trip to the workers."""
    steps = [member.step for member in members]
    tuples = steps[0].source
    is_fresh = tuples is not None and tuples.entry.origin[:1] == members[0].entry.origin[:1]
    plucks = [each for each in draft.steps if each.source is tuples]
    if not (is_fresh and plucks == steps and steps[0].action == Ready(Pluck(0))):
        return None
    draft.steps[:] = [each for each in draft.steps if each not in steps]
    return tuples
