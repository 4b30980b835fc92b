"""Tries a foreign transform on the trial samples, in each form on offer."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calls import Call, CallFailed, Chain
from ffcv_bridge.adapters.contents import walk
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.samples import Conversion
from ffcv_bridge.errors import PipelineError, describe_exception
from ffcv_bridge.plan.forms import CPU, Form
from ffcv_bridge.plan.infer.draft import Context
from ffcv_bridge.plan.infer.offers import Offer, list_offers
from ffcv_bridge.plan.infer.repeats import watch_draws
from ffcv_bridge.plan.infer.scales import ScaleWatch, watch_masks
from ffcv_bridge.plan.infer.trials import SAMPLES
from ffcv_bridge.plan.read.nodes import Node
from ffcv_bridge.runtime.keys import hash_name
from ffcv_bridge.runtime.slots import copy_sample

_MOST_DRAWS = 48  # For a transform that keeps returning its input, as one with a small p does.


@dataclass(frozen=True)
class Attempt:
    offer: Offer
    results: list[Any]  # For the samples that it took.
    error: BaseException | None
    was_made: bool = True


def choose_offer(context: Context, node: Node, before: Form, samples: list[Any]) -> Attempt:
    """Return the first offer that suits all trial samples, or else the one that suits the most."""
    offers, promise = list_offers(node, before), node.options.promise
    if offers and node.options.input and promise.shape is not None and promise.dtype is not None:
        zeros: Any = torch.zeros if promise.is_tensor else np.zeros
        result = zeros(
            promise.shape, dtype=getattr(torch if promise.is_tensor else np, promise.dtype)
        )
        return Attempt(offers[0], [result], None, was_made=False)
    attempts = []
    for offer in offers:
        attempts.append(attempt := try_offer(context, node, offer, samples))
        if attempt.error is None:
            return attempt
    best = max(attempts, key=lambda each: len(each.results), default=None)
    if best is not None and best.results:
        return best
    tried = "".join(
        f"\n  {each.offer.describe()}: {describe_exception(each.error)}"
        for each in attempts
        if each.error
    )
    raise PipelineError(
        f"{node.site} takes no form of its input, which is a {before}."
        f"{tried or ' Only uint8 images with 1, 3 or 4 channels can be PIL images.'}\n"
        "Check its settings, or put the conversion that it needs, such as ToTensor, before it."
    ) from (attempts[0].error if attempts else None)


def try_offer(context: Context, node: Node, offer: Offer, samples: list[Any]) -> Attempt:
    """Call a copy of the node's transform on each sample, and note the first error."""
    transform = context.trials.copy(node.transform)
    chain = Chain([Call(transform, Conversion(), node.options.promise)], offer.form.device)
    convert = Conversion() if offer.is_as_is else offer.conversion
    may_hide_work = len(find_adapter(transform).list_kinds(transform) or ()) != 1
    results, error, is_idle = [], None, True
    with chain.leaving_no_trace(), ScaleWatch(transform) as watch:
        for number in range(_MOST_DRAWS):
            if number >= len(samples) and not (
                is_idle and may_hide_work and not node.options.input
            ):
                break
            try:
                given = convert(copy_sample(samples[number % len(samples)]))
                watch.note(transform, given)
                result = chain.apply(given, [hash_name(node.salt, number)])
            except (CallFailed, TypeError) as failure:
                error, is_idle = error or failure.__cause__ or failure, False
            else:
                is_idle = is_idle and result is given
                results += [result] * (number < len(samples))
    is_suspect = is_idle and offer.form.kind == "numpy" and not node.options.input
    if is_suspect and any(find_adapter(each).ignores(each, "numpy") for each in walk(transform)):
        return Attempt(offer, [], TypeError("torchvision v2 passes over arrays"))
    if results:
        watch.warn(context, node)
        if offer.form.device == CPU:
            watch_masks(context, node, samples, results)
            watch_draws(context, node, chain, partial(_call_each, node, chain, convert, samples))
    return Attempt(offer, results, error)


def _call_each(node: Node, chain: Chain, convert: Conversion, samples: list[Any]) -> list[Any]:
    results = []
    for number, sample in enumerate(samples):
        with contextlib.suppress(CallFailed, TypeError):
            results.append(
                chain.apply(convert(copy_sample(sample)), [hash_name(node.salt, number)])
            )
    return results


def keeps_unit_range(
    context: Context, node: Node, given: Form, after: Form, batch_shape: tuple[int, ...] = ()
) -> bool:
    """Whether a transform of images in 0..1 returns such images, give or take an overshoot.

    It is asked about a made-up image of middle tones, so that the answer is the same for any data.
    """
    if (after.kind, after.layout) != ("tensor", "chw") or not after.dtype.is_floating_point:
        return False
    if given.device.type == "meta":
        return True
    generator = torch.Generator().manual_seed(0)
    probe = torch.rand((*batch_shape, *given.shape), generator=generator) * 0.4 + 0.3
    chain = Chain([Call(context.trials.copy(node.transform), Conversion())], given.device)
    with chain.leaving_no_trace():
        for number in range(SAMPLES):
            with contextlib.suppress(CallFailed):
                result = chain.apply(probe.to(given.device, copy=True), [hash_name(number)])
                if -1e-3 < result.min() <= result.max() < 1.001:
                    return True
    return False
