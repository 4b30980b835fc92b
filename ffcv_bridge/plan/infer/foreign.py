"""Inference for foreign transforms: what to hand them, and what comes back."""

from dataclasses import replace
from typing import Any

import torch

from ffcv_bridge.adapters.base import Declined
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.calling.calls import Call, DeclaredResult, isolate
from ffcv_bridge.calling.describing import read_transform
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.ir.descriptions import UNCHANGED, LookUpTable, Reading, is_table
from ffcv_bridge.ir.samples import NATURAL_LAYOUT, guess_layout, name_dtype
from ffcv_bridge.ir.spec import CPU, SampleSpec
from ffcv_bridge.plan.entries import Entry
from ffcv_bridge.plan.graph import EachSample, Step
from ffcv_bridge.plan.infer.choosing import Outcome, choose_candidate, keeps_unit_range
from ffcv_bridge.plan.infer.conversions import Draft
from ffcv_bridge.plan.infer.whole_batch import infer_whole_batch
from ffcv_bridge.plan.probing import SAMPLES
from ffcv_bridge.plan.select.choices import infer_members
from ffcv_bridge.plan.select.parity import Disagreement, check_reading


def infer_foreign(draft: Draft, entry: Entry, source: Step) -> Step:
    transform, per_sample = entry.transform, entry.options.per_sample
    adapter = find_adapter(transform)
    known = adapter.list_kinds(transform)
    source = look_at(draft, source, is_for_tensors="tensor" in (known or ()))
    output = source.spec.output
    if adapter.mixes_labels(transform):
        raise PipelineError(
            f"{entry.site} mixes labels too. Make mix = Joint(...) of it, and list mix.image here "
            "and mix.labels in the field of the labels."
        )
    if per_sample is False:
        return infer_whole_batch(draft, entry, source, "per_sample=False")
    if per_sample is None and adapter.mixes_samples(transform):
        return infer_whole_batch(draft, entry, source, "it mixes the samples of a batch")
    is_unknown_module = isinstance(transform, torch.nn.Module) and known is None
    if (
        per_sample is None
        and is_unknown_module
        and output.kind == "tensor"
        and not output.is_foreign
    ):
        return infer_whole_batch(draft, entry, source, "a module of unknown origin takes the batch")
    if source.spec.kind is None and source.spec.is_batch:
        raise PipelineError(
            f"{entry.site} works on samples, but the step before it does not return one array or "
            "tensor. Wrap it with per_sample=False."
        )
    return _infer_each_sample(draft, entry, source)


def look_at(draft: Draft, source: Step, is_for_tensors: bool) -> Step:
    """Return the source with the form that it really has, as a foreign transform must take it."""
    spec = source.spec
    if spec.is_batch and spec.kind is not None:  # Custom operations are often vague about theirs.
        seen = SampleSpec.observe(source.probe[0], spec.layout, spec.output, spec.channels)
        if seen.kind is not None:
            after = replace(spec, kind=seen.kind, dtype=seen.dtype, device=seen.device)
            source.spec = spec = after.take_shape(seen.shape).update_output(spec)
    if spec.float16_as_int16:
        tensor = spec.arrange(replace(spec.output, kind="tensor"))
        return draft.convert(source, tensor.view_as_float16())
    # Where the shape of a tensor does not tell, a library for tensors takes it as CHW.
    is_open = (
        is_for_tensors and spec.output.is_guessed and (spec.kind, spec.layout) == ("tensor", "hwc")
    )
    if is_open and spec.is_batch and guess_layout(spec.shape, "chw") == "chw":
        spec = replace(spec, layout="chw", output=replace(spec.output, layout="chw"))
        return draft.convert(source, spec, taken_as=spec)
    return source


def _infer_each_sample(draft: Draft, entry: Entry, source: Step) -> Step:
    before, options, adapter = source.spec, entry.options, find_adapter(entry.transform)
    outcome = choose_candidate(draft.context, entry, before, list(source.probe))
    candidate = outcome.candidate
    results = [outcome.results[number % len(outcome.results)] for number in range(SAMPLES)]
    after = before.observe_result(candidate.spec, results[0])
    was_rescaled = before.is_rescaled or candidate.conversion.rescale == "to_unit"
    is_scaled = adapter.wants_unit_range and was_rescaled
    if is_scaled and keeps_unit_range(draft.context, entry, candidate.spec, after):
        after = replace(after, output=before.output, is_rescaled=True)

    may_compile = draft.context.compile and options.compile
    is_separable = may_compile and outcome.was_called and options.declared == DeclaredResult()
    descriptions: Reading | None = None
    reason = None if may_compile else "compile=False"
    try:
        descriptions = describe(entry, outcome)
        if may_compile and candidate.spec.device == CPU:
            check_reading(draft.context, entry.transform, candidate.spec)
    except Declined as declined:
        reason = reason or str(declined)
        is_separable &= not (
            isinstance(declined, Disagreement) and declined.part is entry.transform
        )

    is_torch_batch = before.is_batch and (before.kind, before.layout) == ("tensor", "chw")
    if is_table(descriptions) and is_torch_batch and candidate.spec.kind == after.kind == "tensor":
        if reason is None and not (before.is_uint8_image and before.device == CPU):
            reason = f"its input is a {before}"
        if reason is not None:  # The values are the same, and it is far quicker.
            return infer_whole_batch(draft, entry, source, reason, takes_any_count=True)

    if reason and is_separable:
        last = infer_members(draft, entry, source, candidate.spec, after, _infer_each_sample)
        if last is not None:
            last.spec, last.make_probe = after, lambda: results
            return last

    draws = not is_table(descriptions)
    call = Call(isolate(entry.transform), candidate.conversion, options.declared, draws)
    action = EachSample(
        call, candidate.is_as_is, None if reason else descriptions, reason, entry.draws
    )
    return draft.add(entry, source, action, after, lambda: results, candidate.describe())


def describe(entry: Entry, outcome: Outcome) -> Reading:
    """Read a transform for the form that it took. Raises `Declined`."""
    spec = outcome.candidate.spec
    if spec.kind is None:
        raise Declined("its input is not an image")
    descriptions = read_transform(entry.transform, spec.given)
    is_natural = len(spec.shape) == 3 and spec.layout == NATURAL_LAYOUT[spec.kind]
    if not is_natural or spec.pil_mode not in (None, "L", "RGB"):
        raise Declined(f"its input is a {spec}")
    if spec.tensor_class.__name__ not in ("Tensor", "Image"):
        raise Declined(f"its input is a {spec.tensor_class.__name__}")
    if outcome.candidate.conversion.rescale is not None:
        raise Declined("it follows kornia, whose floats must become levels first")
    if not outcome.was_called:
        raise Declined("wrap() was told its result, so it was not tried")
    if is_table(descriptions) and entry.draws:
        raise Declined("it is compiled only where every sample takes it")
    if descriptions == (UNCHANGED,) and not _keeps_dtype(spec, outcome.results[0]):
        return (LookUpTable(),)  # Readers take all that is not uint8 for float32.
    return descriptions


def _keeps_dtype(spec: SampleSpec, result: Any) -> bool:
    return name_dtype(getattr(result, "dtype", spec.dtype)) == name_dtype(spec.dtype)
