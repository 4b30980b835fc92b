"""Inference for foreign transforms: what to hand them, and what comes back."""

from dataclasses import replace
from typing import Any

import torch

from ffcv_bridge.adapters.base import Declined
from ffcv_bridge.adapters.calls import Call, Promise, isolate
from ffcv_bridge.adapters.descriptions import UNCHANGED, Pointwise, Reading, is_pointwise
from ffcv_bridge.adapters.reading import read_transform
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.samples import NATURAL_LAYOUT, guess_layout, name_dtype
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.plan.forms import CPU, Form
from ffcv_bridge.plan.infer.agreement import Disagreement, check_reading
from ffcv_bridge.plan.infer.attempts import Attempt, choose_offer, keeps_unit_range
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.infer.members import infer_members
from ffcv_bridge.plan.infer.trials import SAMPLES
from ffcv_bridge.plan.infer.whole_batch import infer_whole_batch
from ffcv_bridge.plan.read.nodes import Node
from ffcv_bridge.plan.steps import EachSample, Step


def infer_foreign(draft: Draft, node: Node, source: Step) -> Step:
    transform, per_sample = node.transform, node.options.per_sample
    adapter = find_adapter(transform)
    known = adapter.list_kinds(transform)
    source = look_at(draft, source, is_for_tensors="tensor" in (known or ()))
    home = source.form.home
    if adapter.mixes_labels(transform):
        raise PipelineError(
            f"{node.site} mixes labels too. Make mix = Joint(...) of it, and list mix.image here "
            "and mix.labels in the field of the labels."
        )
    if per_sample is False:
        return infer_whole_batch(draft, node, source, "per_sample=False")
    if per_sample is None and adapter.mixes_samples(transform):
        return infer_whole_batch(draft, node, source, "it mixes the samples of a batch")
    is_unknown_module = isinstance(transform, torch.nn.Module) and known is None
    if per_sample is None and is_unknown_module and home.kind == "tensor" and not home.is_foreign:
        return infer_whole_batch(draft, node, source, "a module of unknown origin takes the batch")
    if source.form.kind is None and source.form.is_batch:
        raise PipelineError(
            f"{node.site} works on samples, but the step before it does not return one array or "
            "tensor. Wrap it with per_sample=False."
        )
    return _infer_each_sample(draft, node, source)


def look_at(draft: Draft, source: Step, is_for_tensors: bool) -> Step:
    """Return the source with the form that it really has, as a foreign transform must take it."""
    form = source.form
    if form.is_batch and form.kind is not None:  # Custom operations are often vague about theirs.
        seen = Form.observe(source.trial[0], form.layout, form.home, form.channels)
        if seen.kind is not None:
            after = replace(form, kind=seen.kind, dtype=seen.dtype, device=seen.device)
            source.form = form = after.take_shape(seen.shape).move_home(form)
    if form.hides_halves:
        tensor = form.arrange(replace(form.home, kind="tensor"))
        return draft.convert(source, tensor.reveal_halves())
    # Where the shape of a tensor does not tell, a library for tensors takes it as CHW.
    is_open = (
        is_for_tensors and form.home.is_guessed and (form.kind, form.layout) == ("tensor", "hwc")
    )
    if is_open and form.is_batch and guess_layout(form.shape, "chw") == "chw":
        form = replace(form, layout="chw", home=replace(form.home, layout="chw"))
        return draft.convert(source, form, taken_as=form)
    return source


def _infer_each_sample(draft: Draft, node: Node, source: Step) -> Step:
    before, options, adapter = source.form, node.options, find_adapter(node.transform)
    attempt = choose_offer(draft.context, node, before, list(source.trial))
    offer = attempt.offer
    results = [attempt.results[number % len(attempt.results)] for number in range(SAMPLES)]
    after = before.observe_result(offer.form, results[0])
    was_rescaled = before.is_rescaled or offer.conversion.rescale == "to_unit"
    is_scaled = adapter.wants_unit_range and was_rescaled
    if is_scaled and keeps_unit_range(draft.context, node, offer.form, after):
        after = replace(after, home=before.home, is_rescaled=True)

    may_compile = draft.context.compile and options.compile
    is_separable = may_compile and attempt.was_made and options.promise == Promise()
    descriptions: Reading | None = None
    reason = None if may_compile else "compile=False"
    try:
        descriptions = describe(node, attempt)
        if may_compile and offer.form.device == CPU:
            check_reading(draft.context, node.transform, offer.form)
    except Declined as declined:
        reason = reason or str(declined)
        is_separable &= not (isinstance(declined, Disagreement) and declined.part is node.transform)

    is_torch_batch = before.is_batch and (before.kind, before.layout) == ("tensor", "chw")
    if is_pointwise(descriptions) and is_torch_batch and offer.form.kind == after.kind == "tensor":
        if reason is None and not (before.is_uint8_image and before.device == CPU):
            reason = f"its input is a {before}"
        if reason is not None:  # The values are the same, and it is far quicker.
            return infer_whole_batch(draft, node, source, reason, takes_any_count=True)

    if reason and is_separable:
        last = infer_members(draft, node, source, offer.form, after, _infer_each_sample)
        if last is not None:
            last.form, last.make_trial = after, lambda: results
            return last

    draws = not is_pointwise(descriptions)
    call = Call(isolate(node.transform), offer.conversion, options.promise, draws)
    action = EachSample(call, offer.is_as_is, None if reason else descriptions, reason, node.draws)
    return draft.add(node, source, action, after, lambda: results, offer.describe())


def describe(node: Node, attempt: Attempt) -> Reading:
    """Read a transform for the form that it took. Raises `Declined`."""
    form = attempt.offer.form
    if form.kind is None:
        raise Declined("its input is not an image")
    descriptions = read_transform(node.transform, form.given)
    is_natural = len(form.shape) == 3 and form.layout == NATURAL_LAYOUT[form.kind]
    if not is_natural or form.pil_mode not in (None, "L", "RGB"):
        raise Declined(f"its input is a {form}")
    if form.tensor_class.__name__ not in ("Tensor", "Image"):
        raise Declined(f"its input is a {form.tensor_class.__name__}")
    if attempt.offer.conversion.rescale is not None:
        raise Declined("it follows kornia, whose floats must become levels first")
    if not attempt.was_made:
        raise Declined("wrap() was told its result, so it was not tried")
    if is_pointwise(descriptions) and node.draws:
        raise Declined("it is compiled only where every sample takes it")
    if descriptions == (UNCHANGED,) and not _keeps_dtype(form, attempt.results[0]):
        return (Pointwise(),)  # Readers take all that is not uint8 for float32.
    return descriptions


def _keeps_dtype(form: Form, result: Any) -> bool:
    return name_dtype(getattr(result, "dtype", form.dtype)) == name_dtype(form.dtype)
