"""Chooses a foreign transform's input candidate, by calling it on the probe samples with each."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calling.calls import Call, CallFailed, Chain, DeclaredResult
from ffcv_bridge.adapters.calling.contents import walk
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.spec import CPU, SampleSpec
from ffcv_bridge.loading.plan.actions import Candidate
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.infer.candidates import list_candidates
from ffcv_bridge.loading.plan.infer.repeats import check_draws
from ffcv_bridge.loading.plan.infer.scales import ScaleCheck
from ffcv_bridge.loading.plan.probing import SAMPLES
from ffcv_bridge.utils.errors import PipelineError, describe_exception
from ffcv_bridge.utils.hashing import hash_name
from ffcv_bridge.utils.trees import copy_sample

_MAX_DRAWS = 48  # Limit on probe calls while a transform returns its input, as with a small p.


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    results: list[object]  # For the samples on which the call succeeded.
    error: BaseException | None
    was_called: bool = True


def choose_candidate(
    context: Context, entry: Entry, before: SampleSpec, samples: list[object]
) -> Outcome:
    """Return the first candidate that works on all probe samples, or else on the most."""
    candidates = list_candidates(entry, before)
    declared = entry.options.declared
    is_declared = declared.shape is not None and declared.dtype is not None
    if candidates and entry.options.input and is_declared:
        return Outcome(candidates[0], [_make_zeros(declared)], None, was_called=False)
    outcomes = []
    for candidate in candidates:
        outcomes.append(outcome := probe_candidate(context, entry, candidate, samples))
        if outcome.error is None and not _formats_array(outcome, candidates):
            return outcome
    best = max(outcomes, key=lambda outcome: len(outcome.results), default=None)
    if best is not None and best.results:
        return best
    tried = "".join(
        f"\n  {outcome.candidate.describe()}: {describe_exception(outcome.error)}"
        for outcome in outcomes
        if outcome.error
    )
    raise PipelineError(
        f"{entry.site} failed on every input type tried. Its input is a {before}."
        f"{tried or ' Only uint8 images with 1, 3 or 4 channels can be PIL images.'}",
        remedy="Check its settings, or put the conversion it needs, such as ToTensor, before it.",
    ) from (outcomes[0].error if outcomes else None)


def _make_zeros(declared: DeclaredResult) -> object:
    if declared.is_tensor:
        return torch.zeros(declared.shape or (), dtype=getattr(torch, str(declared.dtype)))
    return np.zeros(declared.shape or (), declared.dtype)


def _formats_array(outcome: Outcome, candidates: list[Candidate]) -> bool:
    """Whether it made text of a number that it got as an array, which would read "[3]"."""
    takes_numbers = any(candidate.conversion.to_number for candidate in candidates)
    is_text = all(isinstance(result, str) for result in outcome.results)
    return takes_numbers and is_text and not outcome.candidate.conversion.to_number


def probe_candidate(
    context: Context, entry: Entry, candidate: Candidate, samples: list[Any]
) -> Outcome:
    """Call a copy of the entry's transform on each sample, and record the first error."""
    transform = context.prober.copy(entry.transform)
    chain = Chain([Call(transform, Conversion(), entry.options.declared)], candidate.spec.device)
    convert = Conversion() if candidate.is_as_is else candidate.conversion
    may_hide_work = len(find_adapter(transform).list_kinds(transform) or ()) != 1
    results = []
    error = None
    is_no_op = True
    with chain.preserving_rng_state(), ScaleCheck(transform) as scales:
        for number in range(_MAX_DRAWS):
            needs_more = is_no_op and may_hide_work and not entry.options.input
            if number >= len(samples) and not needs_more:
                break
            try:
                given = convert(copy_sample(samples[number % len(samples)]))
                scales.note(transform, given)
                result = chain.apply(given, [hash_name(entry.salt, number)])
            except (CallFailed, TypeError) as failure:
                error = error or failure.__cause__ or failure
                is_no_op = False
            else:
                is_no_op = is_no_op and result is given
                results += [result] * (number < len(samples))
    is_suspect = is_no_op and candidate.spec.kind == "numpy" and not entry.options.input
    if is_suspect and any(find_adapter(part).ignores(part, "numpy") for part in walk(transform)):
        return Outcome(candidate, [], TypeError("torchvision v2 passes over arrays"))
    if results:
        scales.warn(context, entry)
        if candidate.spec.device == CPU:
            check_draws(context, entry, chain, partial(_call_each, entry, chain, convert, samples))
    return Outcome(candidate, results, error)


def _call_each(
    entry: Entry, chain: Chain, convert: Conversion, samples: list[object]
) -> list[object]:
    results = []
    for number, sample in enumerate(samples):
        with contextlib.suppress(CallFailed, TypeError):
            results.append(
                chain.apply(convert(copy_sample(sample)), [hash_name(entry.salt, number)])
            )
    return results


def keeps_unit_range(
    context: Context,
    entry: Entry,
    given: SampleSpec,
    after: SampleSpec,
    batch_shape: tuple[int, ...] = (),
) -> bool:
    """Whether a transform keeps images within 0..1, apart from a small overshoot.

    The probe is a synthetic image of mid-tones, so that the answer does not depend on the data.
    """
    if (after.kind, after.layout) != ("tensor", "chw") or not after.dtype.is_floating_point:
        return False
    if given.device.type == "meta":
        return True
    generator = torch.Generator().manual_seed(0)
    probe = torch.rand((*batch_shape, *given.shape), generator=generator) * 0.4 + 0.3
    chain = Chain([Call(context.prober.copy(entry.transform), Conversion())], given.device)
    with chain.preserving_rng_state():
        for number in range(SAMPLES):
            with contextlib.suppress(CallFailed):
                result = chain.apply(probe.to(given.device, copy=True), [hash_name(number)])
                if -1e-3 < result.min() <= result.max() < 1.001:
                    return True
    return False
