"""Inference for one transform that takes several fields at once.

Where kernels can do it for all of them, each field has a program of its own. As those have the same
salt and the same choices, they make the same draws. Otherwise the fields travel to the library as
one tuple for each sample.
"""

from dataclasses import dataclass, replace
from typing import Any

from ffcv_bridge.adapters.base import Declined
from ffcv_bridge.adapters.calls import Call, isolate
from ffcv_bridge.adapters.descriptions import is_pointwise
from ffcv_bridge.adapters.joint import JointCall, OnMask, Seat, make_empty
from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.adapters.samples import NATURAL_LAYOUT, Conversion
from ffcv_bridge.adapters.targets import LISTS, Role
from ffcv_bridge.errors import PipelineError, describe_exception
from ffcv_bridge.plan.forms import CPU, Form, Home
from ffcv_bridge.plan.infer.agreement import check_reading
from ffcv_bridge.plan.infer.attempts import Attempt, try_offer
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.infer.foreign import describe
from ffcv_bridge.plan.infer.offers import Offer, convert_form, list_offers
from ffcv_bridge.plan.infer.trials import SAMPLES
from ffcv_bridge.plan.lower.fuse import is_sure_to_compile
from ffcv_bridge.plan.read.nodes import Node
from ffcv_bridge.plan.steps import EachSample, Ready, Step
from ffcv_bridge.tasks.joint import Pluck, Zip

_RAGGED = Home("tensor", is_foreign=True, is_guessed=True, is_ragged=True)


@dataclass
class Strand:
    """One member of a `Joint`, on its way through the parts of the transform."""

    node: Node  # Of the current part.
    role: Role
    step: Step  # The last so far.


@dataclass(frozen=True)
class _Outcome:
    """What a trial made of one strand."""

    offer: Offer
    results: list[Any]
    form: Form


def infer_together(draft: Draft, strands: list[Strand]) -> None:
    """Move each strand on by one part. The first is an image."""
    node = strands[0].node
    try:
        find_adapter(node.transform).check_roles(node.transform, {each.role for each in strands})
    except Declined as declined:
        raise PipelineError(f"{node.site} cannot be in this Joint: {declined}.") from None
    call, offers, results = _try(draft, strands)
    outcomes = [
        _Outcome(offer, list(own), _observe(strand, offer, own[0]))
        for strand, offer, own in zip(strands, offers, zip(*results, strict=True), strict=True)
    ]
    try:
        if not node.options.compile:
            raise Declined("compile=False")
        steps = _compile(draft, strands, outcomes)
        draft.steps += steps
    except Declined as declined:
        steps = _call_library(draft, strands, outcomes, call, str(declined), results)
    for strand, step in zip(strands, steps, strict=True):
        strand.step = step


def _try(draft: Draft, strands: list[Strand]) -> tuple[JointCall, tuple[Offer, ...], list[Any]]:
    """Return the first way of calling that suits any trial sample, and what that returned."""
    node, errors = strands[0].node, []
    samples = _zip_trials(strands)
    as_is = Offer(Conversion(), _describe_tuple(strands), is_as_is=True)
    for offers in zip(*map(_list_offers, strands), strict=False):
        call = JointCall(node.transform, list(map(_make_seat, strands, offers)))
        attempt = try_offer(draft.context, replace(node, transform=call), as_is, samples)
        if results := attempt.results:
            return call, offers, [results[number % len(results)] for number in range(SAMPLES)]
        errors += [attempt.error] if attempt.error else []
    fields = ", ".join(repr(strand.node.field) for strand in strands)
    cause = describe_exception(errors[0]) if errors else "it takes no form of them"
    raise PipelineError(
        f"{node.site} fails on the first samples of {fields}: {cause}. "
        "Check its settings, and what those fields hold."
    ) from next(iter(errors), None)


def _zip_trials(strands: list[Strand]) -> list[tuple[Any, ...]]:
    return list(zip(*(strand.step.trial for strand in strands), strict=True))


def _list_offers(strand: Strand) -> list[Offer]:
    """Only images have a choice. The others repeat their one offer."""
    form, adapter = strand.step.form, find_joint_adapter(strand.node.transform)
    if strand.role in LISTS:
        return [Offer(Conversion(), form)] * SAMPLES
    if strand.role == "mask":
        offer = convert_form(form, adapter.mask_kind or "numpy", False, False)
        return [replace(offer, form=replace(offer.form, is_mask=True))] * SAMPLES if offer else []
    return list_offers(strand.node, form)


def _make_seat(strand: Strand, offer: Offer) -> Seat:
    field, role = strand.node.field, strand.role
    if role in LISTS:
        return Seat(field, role, Conversion(), empty=make_empty(role, strand.step.trial))
    is_flat = role == "mask" and strand.step.form.home.is_flat and offer.form.channels == 1
    return Seat(field, role, replace(offer.conversion, flattens=is_flat))


def _describe_tuple(strands: list[Strand]) -> Form:
    devices = [strand.step.form.device for strand in strands]
    return Form(None, None, (), None, Home(), next((it for it in devices if it != CPU), CPU))


def _observe(strand: Strand, offer: Offer, result: Any) -> Form:
    if strand.role in LISTS:
        return replace(Form.observe(result, None, _RAGGED), layout=None, is_foreign=True)
    before = strand.step.form
    after = before.observe_result(offer.form, result)
    keeps_axes = before.home.is_flat or offer.form.kind == "tensor"
    if strand.role == "mask" and after.kind == "tensor" and keeps_axes:
        home = replace(before.home, kind="tensor", is_foreign=True)
        return replace(after, layout="chw", home=home)
    return after


def _compile(draft: Draft, strands: list[Strand], outcomes: list[_Outcome]) -> list[Step]:
    """Return a step for each strand, or raise `Declined`."""
    if any(strand.role in LISTS for strand in strands):
        raise Declined("boxes and keypoints are moved by their library")
    steps = []
    for strand, outcome in zip(strands, outcomes, strict=True):
        node, offer, after = strand.node, outcome.offer, outcome.form
        reading = describe(node, Attempt(offer, outcome.results, None))
        if offer.form.device != CPU or after.layout != NATURAL_LAYOUT.get(after.kind):
            raise Declined(f"field {node.field!r} is a {after}")
        transform = isolate(node.transform)
        transform = OnMask(transform) if offer.form.is_mask else transform
        action = EachSample(Call(transform, offer.conversion, draws=False), False, reading, None)
        make_trial = outcome.results.copy
        steps.append(Step(node, strand.step, action, after, make_trial, offer.describe()))
        # In Python it would draw from another stream than its partners' kernels do.
        if not (is_pointwise(reading) or is_sure_to_compile(steps[-1])):
            raise Declined(f"field {node.field!r} is a {strand.step.form}")
        check_reading(draft.context, node.transform, offer.form)
    return steps


def _call_library(
    draft: Draft,
    strands: list[Strand],
    outcomes: list[_Outcome],
    call: JointCall,
    reason: str,
    results: list[Any],
) -> list[Step]:
    node, form = strands[0].node, _describe_tuple(strands)
    source = _resume_tuples(draft, strands)
    if source is None:
        source = draft.add(node, strands[0].step, Ready(Zip()), form, _zip_trials(strands).copy)
        source.others = tuple(strand.step for strand in strands[1:])
    action = EachSample(Call(call, Conversion()), True, None, reason)
    givens = [outcome.offer.describe() for outcome in outcomes]
    tuples = draft.add(node, source, action, form, results.copy, givens[0])
    tuples.partners = tuple(zip([strand.node for strand in strands], givens, strict=True))[1:]
    return [
        draft.add(strand.node, tuples, Ready(Pluck(number)), outcome.form, outcome.results.copy)
        for number, (strand, outcome) in enumerate(zip(strands, outcomes, strict=True))
    ]


def _resume_tuples(draft: Draft, strands: list[Strand]) -> Step | None:
    """If the strands have only just been parted, take that back, and save a trip to the workers."""
    steps = [strand.step for strand in strands]
    tuples = steps[0].source
    is_fresh = tuples is not None and tuples.node.origin[:1] == strands[0].node.origin[:1]
    plucks = [each for each in draft.steps if each.source is tuples]
    if not (is_fresh and plucks == steps and steps[0].action == Ready(Pluck(0))):
        return None
    draft.steps[:] = [each for each in draft.steps if each not in steps]
    return tuples
