"""Inference for foreign transforms: what to hand them, and what comes back."""

import contextlib
import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import Adapter, Declined
from ffcv_bridge.adapters.calls import Call, CallFailed, Chain
from ffcv_bridge.adapters.contents import walk
from ffcv_bridge.adapters.descriptions import Description, Pointwise
from ffcv_bridge.adapters.generators import Generators
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.samples import (
    NATURAL_LAYOUT,
    Conversion,
    find_kind,
    name_dtype,
)
from ffcv_bridge.errors import PipelineError, describe_exception
from ffcv_bridge.plan.draft import Draft
from ffcv_bridge.plan.forms import CPU, Form, Home
from ffcv_bridge.plan.offers import Offer, list_offers
from ffcv_bridge.plan.read import Node
from ffcv_bridge.plan.scales import watch_scales
from ffcv_bridge.plan.steps import EachSample, Ready, Step
from ffcv_bridge.plan.trials import SAMPLES, copy_sample, make_alike
from ffcv_bridge.runtime.keys import hash_name
from ffcv_bridge.tasks.python import CallOnBatch


def infer_foreign(draft: Draft, node: Node, source: Step) -> Step:
    adapter = find_adapter(node.transform)
    source = _look_at(draft, source)
    home, per_sample = source.form.home, node.options.per_sample
    is_unknown_module = (
        isinstance(node.transform, torch.nn.Module) and adapter.list_kinds(node.transform) is None
    )
    if per_sample is False:
        return _infer_whole_batch(draft, node, source, "per_sample=False")
    if per_sample is None and is_unknown_module and home.kind == "tensor" and not home.is_foreign:
        return _infer_whole_batch(draft, node, source, "a module of unknown origin takes the batch")
    if source.form.kind is None and source.form.is_batch:
        raise PipelineError(
            f"{node.site} works on samples, but the step before it does not return one array or "
            "tensor. Wrap it with per_sample=False."
        )
    return _infer_each_sample(draft, node, source, adapter)


def _look_at(draft: Draft, source: Step) -> Step:
    """Correct a declared form by the trial, as custom operations are often vague about theirs."""
    form = source.form
    if form.is_batch and form.kind is not None:
        seen = Form.observe(source.trial[0], form.layout, form.home, form.channels)
        if seen.kind is not None:
            after = replace(form, kind=seen.kind, dtype=seen.dtype, device=seen.device)
            source.form = form = after.take_shape(seen.shape).move_home(form)
    if form.hides_halves:
        return draft.convert(
            source, form.arrange(replace(form.home, kind="tensor")).reveal_halves()
        )
    return source


def _copy_for_trial(transform: Any) -> Any:
    """So that trial calls leave no mark on a transform that counts, or keeps statistics."""
    with contextlib.suppress(Exception):
        return copy.deepcopy(transform)
    return transform


@dataclass(frozen=True)
class _Attempt:
    offer: Offer
    results: list[Any]
    error: BaseException | None


def _infer_each_sample(draft: Draft, node: Node, source: Step, adapter: Adapter) -> Step:
    before, options = source.form, node.options
    samples = list(source.trial)
    attempt = _choose_offer(draft, node, before, samples)
    offer, results = (
        attempt.offer,
        [attempt.results[i % len(attempt.results)] for i in range(SAMPLES)],
    )
    after = _observe_results(before, offer, results, adapter)

    descriptions: tuple[Description, ...] | None = None
    try:
        descriptions = _describe(node, adapter, offer)
        if not (draft.context.compile and options.compile):
            raise Declined("compile=False")
        reason = None
    except Declined as declined:
        reason = str(declined) if draft.context.compile and options.compile else "compile=False"

    is_pointwise = descriptions == (Pointwise(),)
    is_torch_batch = before.is_batch and (before.kind, before.layout) == ("tensor", "chw")
    if is_pointwise and is_torch_batch and offer.conversion.kind == after.kind == "tensor":
        if reason is None and not (before.is_uint8_image and before.device == CPU):
            reason = f"its input is a {before}"
        if reason is not None and options.promise.shape is None:  # Same values, and far quicker.
            return _infer_whole_batch(draft, node, source, reason, is_checked=True)

    call = Call(
        adapter.isolate(node.transform), offer.conversion, options.promise, not is_pointwise
    )
    action = EachSample(call, offer.is_as_is, None if reason else descriptions, reason)
    return draft.add(node, source, action, after, lambda: results, str(offer.form))


def _describe(node: Node, adapter: Adapter, offer: Offer) -> tuple[Description, ...]:
    form = offer.form
    if form.kind is None:
        raise Declined("its input is not an image")
    descriptions = adapter.read(node.transform, form.kind)
    if form.layout != NATURAL_LAYOUT[form.kind] or form.pil_mode not in (None, "L", "RGB"):
        raise Declined(f"its input is a {form}")
    if offer.conversion.rescale is not None:
        raise Declined("it follows kornia, whose floats must become levels first")
    return descriptions


def _choose_offer(draft: Draft, node: Node, before: Form, samples: list[Any]) -> _Attempt:
    """Return the first offer that suits all trial samples, or else the one that suits the most."""
    offers, promise = list_offers(node, before), node.options.promise
    if offers and node.options.input and promise.shape is not None and promise.dtype is not None:
        return _Attempt(offers[0], [_fake_result(node)] * len(samples), None)
    attempts = []
    for offer in offers:
        attempts.append(attempt := _attempt(draft, node, offer, samples, before.device))
        if attempt.error is None:
            break
    best = max(attempts, key=lambda each: len(each.results), default=None)
    if best is not None and best.results:
        return best
    tried = "".join(
        f"\n  {each.offer.form}: {describe_exception(each.error)}"
        for each in attempts
        if each.error
    )
    raise PipelineError(
        f"{node.site} takes no form of its input, which is a {before}."
        f"{tried or ' Only uint8 images with 1, 3 or 4 channels can be PIL images.'}\n"
        "Check its settings, and put the conversion that it needs, such as ToTensor, before it."
    ) from (attempts[0].error if attempts else None)


def _fake_result(node: Node) -> Any:
    """`wrap` was told everything, so the transform is not called before its time."""
    promise = node.options.promise
    assert promise.shape is not None
    if promise.is_tensor:
        return torch.zeros(promise.shape, dtype=getattr(torch, str(promise.dtype)))
    return np.zeros(promise.shape, promise.dtype)


def _attempt(
    draft: Draft, node: Node, offer: Offer, samples: list[Any], device: torch.device
) -> _Attempt:
    transform = _copy_for_trial(node.transform)
    chain = Chain([Call(transform, Conversion(), node.options.promise)], device)
    results, error, untouched = [], None, 0
    with chain.leaving_no_trace(), watch_scales(draft.context, node, transform) as note_input:
        for number, sample in enumerate(samples):
            try:
                given = offer.conversion(copy_sample(sample))
                note_input(given)
                results.append(chain.apply(given, [hash_name(node.salt, number)]))
            except (CallFailed, TypeError) as failure:
                error = error or failure.__cause__ or failure
            else:
                untouched += results[-1] is given
    is_idle = untouched == len(samples) and offer.form.kind == "numpy" and not node.options.input
    if is_idle and any(find_adapter(each).ignores(each, "numpy") for each in walk(transform)):
        return _Attempt(offer, [], TypeError("torchvision v2 passes over arrays"))
    return _Attempt(offer, results, error)


def _observe_results(before: Form, offer: Offer, results: list[Any], adapter: Adapter) -> Form:
    given, kind = offer.form, find_kind(results[0])
    likely = given.layout if kind == given.kind else NATURAL_LAYOUT.get(kind)
    after = replace(Form.observe(results[0], likely, before.home, given.channels), is_foreign=True)
    if adapter.wants_unit_range and (before.is_rescaled or offer.conversion.rescale == "to_unit"):
        # An overshoot now and then is clipped. Leaving 0..1 every time is a change of scale.
        is_image = (
            after.kind == "tensor" and after.layout == "chw" and after.dtype.is_floating_point
        )
        if is_image and any(-1e-3 < each.min() <= each.max() < 1.001 for each in _peek(results)):
            return replace(after, is_rescaled=True)
    return replace(after, home=_find_home(before, given, after))


def _peek(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.zeros(1) if each.is_meta else each.detach() for each in tensors]


def _find_home(before: Form, given: Form, after: Form) -> Home:
    """A conversion that the transform made itself is the user's, and so is there to stay."""
    home = before.home
    if after.kind is None:
        return home
    if after.kind == "tensor":
        # Levels that became floats while we had them lent out as a tensor stay a tensor.
        lent = "uint8" if before.is_rescaled else name_dtype(before.dtype)
        was_retyped = home.kind == "numpy" and name_dtype(after.dtype) != lent
        has_moved = given.kind != "tensor" or was_retyped or after.layout != given.layout
    else:
        has_moved = home.is_foreign or after.layout not in (given.layout, "hwc")
    if not has_moved:
        return replace(home, device=after.device) if after.device != given.device else home
    is_chw = after.layout == "chw"
    kind: Any = "tensor" if after.kind == "tensor" else "numpy"
    device = home.device if kind == "tensor" and after.device == given.device else after.device
    is_foreign = kind == "tensor" or is_chw
    return Home(kind, after.layout, device, is_foreign=is_foreign, is_torch_image=is_chw)


def _infer_whole_batch(
    draft: Draft, node: Node, source: Step, reason: str, is_checked: bool = False
) -> Step:
    context, adapter, wanted = draft.context, find_adapter(node.transform), node.options.input
    source = draft.bring_home(source)
    if wanted is None and "tensor" in (adapter.list_kinds(node.transform) or ()):
        wanted = "tensor"
    if wanted is not None and source.form.kind is not None:
        kind: Any = wanted
        device = source.form.device if wanted == "tensor" else CPU
        source = draft.arrange(source, Home(kind, NATURAL_LAYOUT[wanted], device))
    before = source.form
    rescales = adapter.wants_unit_range and before.is_uint8_image
    conversion = Conversion("tensor", None, "to_unit") if rescales else Conversion()

    transform = _copy_for_trial(node.transform)
    generators = Generators(transform, before.device)
    trial = CallOnBatch(node.site, Chain([Call(transform, conversion)]), None)
    with generators.preserved(), watch_scales(context, node, transform):
        states = generators.read_states()
        result = context.trials.run(trial, make_alike(source.trial), in_full=not is_checked)
        draws = generators.have_moved(states)

    after = Form(None, None, (), None, before.home, is_batch=True)
    if find_kind(result) in ("numpy", "tensor") and result.ndim:
        kind = find_kind(result)
        likely = before.layout if kind == before.kind else NATURAL_LAYOUT[kind]
        seen = Form.observe(result[0, ...], likely, before.home, before.channels)
        after = replace(seen, is_batch=True, is_foreign=True)
        if before.home.kind == "numpy" or seen.kind != before.kind:
            after = replace(after, home=_find_home(before, before, after))
        else:
            after = after.move_home(before)
        with _blaming_promise(node):
            node.options.promise.check(result[0, ...])

    # Only the caller's thread can lend its generators out and put them back unnoticed.
    is_keyed = draws and context.storage is not None
    chain = Chain([Call(adapter.isolate(node.transform), conversion)], before.device)
    task = CallOnBatch(node.site, chain, node.salt if is_keyed else None)
    action = Ready(task, "caller" if is_keyed else "stage", reason)
    return draft.add(node, source, action, after, lambda: result, f"a batch: {before}")


@contextlib.contextmanager
def _blaming_promise(node: Node) -> Any:
    try:
        yield
    except ValueError as error:
        raise PipelineError(
            f"{node.site}: {error}. Correct that keyword, or leave it out."
        ) from None
