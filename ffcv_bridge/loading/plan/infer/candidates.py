"""Chooses a foreign transform's input type, by calling it on the probe samples with each."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Literal

import numpy as np
import torch

from ffcv_bridge.adapters.calling.calls import Call, CallFailed, Chain, DeclaredResult
from ffcv_bridge.adapters.calling.contents import walk
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.compiler.ir.samples import KINDS, NATURAL_LAYOUT, PLAIN_MODES, Kind, guess_layout
from ffcv_bridge.compiler.ir.spec import CPU, Array, OutputFormat, PilImage, SampleSpec, Tensor
from ffcv_bridge.loading.plan.actions import Candidate
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.infer.checks import ScaleCheck, check_draws
from ffcv_bridge.loading.plan.probing import SAMPLES
from ffcv_bridge.utils.errors import PipelineError, describe_exception
from ffcv_bridge.utils.hashing import hash_name
from ffcv_bridge.utils.trees import copy_sample

_MAX_DRAWS = 48  # Limit on probe calls while a transform returns its input, as with a small p.


def list_candidates(entry: Entry, spec: SampleSpec) -> list[Candidate]:
    """Return the ways to pass a sample of `spec` to the entry's transform, best first."""
    return [_mark(entry, candidate) for candidate in _list_unmarked(entry, spec)]


def _mark(entry: Entry, candidate: Candidate) -> Candidate:
    """Give a tensor the subclass that tells a library which of several fields is an image.

    A plain tensor that an earlier child returned stays plain, as settings may depend on its class.
    The exception is a Joint of several images, where torchvision would transform only the first.
    """
    is_from_sibling = candidate.is_as_is and entry.follows_sibling and entry.joint_images == 1
    if not entry.joint_images or candidate.spec.kind != "tensor" or is_from_sibling:
        return candidate
    cls = find_joint_adapter(entry.transform).find_image_class()
    spec = replace(candidate.spec, container=Tensor(candidate.spec.device, cls))
    return Candidate(replace(candidate.conversion, tensor_class=cls), spec)


def _list_unmarked(entry: Entry, spec: SampleSpec) -> list[Candidate]:
    transform = entry.transform
    adapter = find_adapter(entry.transform)
    if spec.kind is None:
        return [Candidate(Conversion(), spec, is_as_is=True)]
    known = adapter.list_kinds(transform)
    wanted = entry.options.input
    # We hold masks and grey images with a channel axis, which the user's code does not expect.
    has_added_axis = spec.output.axes == "hw" and len(spec.shape) == 3 and spec.channels == 1
    flattens = known is None and has_added_axis

    # An array that may not be an image reaches the user's code with its axes unchanged.
    is_hwc_for_sure = len(spec.shape) == 3 and guess_layout(spec.shape, "chw") == "hwc"
    moves_axes = flattens or (wanted == "tensor" and is_hwc_for_sure)
    keeps_axes = known is None and spec.output.is_guessed and not moves_axes
    candidates = []
    for kind in [wanted] if wanted else _rank_kinds(spec, known):
        if candidate := convert_spec(spec, kind, adapter.wants_unit_range, keeps_axes):
            is_flat = flattens and kind in ("numpy", spec.output.kind)
            candidates.append(_flatten(candidate) if is_flat else candidate)
    if wanted or adapter.wants_unit_range:
        return candidates
    if adapter.misreads(transform, spec.pil_mode):
        return [candidate for candidate in candidates if candidate.spec.kind != "pil"]

    # Drop input types that the transform ignores. Keep tensors last, as ToTensor may ignore one.
    ignored = [
        candidate for candidate in candidates if adapter.ignores(transform, candidate.spec.kind)
    ]
    candidates = [candidate for candidate in candidates if candidate not in ignored]
    candidates += [candidate for candidate in ignored if candidate.spec.kind == "tensor"]
    if known is None and spec.shape in ((), (1,)):  # A label, as a `target_transform` takes it.
        candidates.append(Candidate(Conversion(to_number=True), SampleSpec(output=spec.output)))

    as_is = Candidate(Conversion(spec.kind, tensor_class=spec.tensor_class), spec, is_as_is=True)
    is_marked = spec.tensor_class is not torch.Tensor  # A subclass such as Mask must be kept.
    is_expected = known is None or (
        (entry.follows_sibling or is_marked) and spec.kind in (*known, "pil")
    )
    if spec.maker == "transform" and flattens:
        return sorted(candidates, key=lambda candidate: candidate.spec.kind != spec.kind)
    if spec.maker == "transform" and is_expected:
        return [as_is, *candidates]
    return [*candidates, as_is] if spec.encoding == "rescaled" else candidates


def _flatten(candidate: Candidate) -> Candidate:
    spec = replace(candidate.spec, shape=candidate.spec.size, layout="hwc")
    return Candidate(replace(candidate.conversion, flattens=True), spec)


def _rank_kinds(spec: SampleSpec, known: tuple[Kind, ...] | None) -> list[Kind]:
    output = spec.output
    first: tuple[Kind, ...] = ()
    if known is not None:
        first = ("tensor",) if output.kind == "tensor" and "tensor" in known else ()
    elif output.is_guessed or output.torch_image:
        first = (output.kind,)
    return list(dict.fromkeys([*first, *(known or ()), *KINDS]))


def convert_spec(
    spec: SampleSpec, kind: Kind, wants_unit_range: bool, keeps_axes: bool
) -> Candidate | None:
    """Return the candidate that converts `spec` to `kind`, or None if that is impossible."""
    rescale: Literal["to_unit", "to_uint8"] | None = None
    channels = spec.channels if len(spec.shape) == 3 else None
    if spec.encoding == "rescaled" and not (wants_unit_range and kind == "tensor"):
        spec = replace(spec, dtype=torch.uint8)
        rescale = "to_uint8"
    if kind == "pil":
        if not spec.fits_pil:
            return None
        mode = spec.pil_mode or PLAIN_MODES[spec.channels]
        converted = replace(spec.arrange(OutputFormat(axes="hwc")), container=PilImage(mode))
        return Candidate(Conversion(kind, spec.layout, rescale, channels=channels), converted)
    container = Tensor(spec.device, spec.tensor_class) if kind == "tensor" else Array()
    try:
        converted = spec.arrange(
            OutputFormat(container, None if keeps_axes else NATURAL_LAYOUT[kind])
        )
    except TypeError:  # NumPy and torch each have dtypes that the other lacks.
        return None
    if kind == "tensor" and wants_unit_range and spec.is_uint8_image:
        converted = replace(converted, dtype=torch.float32)
        rescale = "to_unit"
    layout = None if keeps_axes else spec.layout
    conversion = Conversion(kind, layout, rescale, spec.tensor_class, channels=channels)
    return Candidate(conversion, converted)


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    results: list[object]  # For the samples on which the call succeeded.
    error: BaseException | None

    @property
    def probe(self) -> list[object]:
        """The results, repeated so that there is one for each probe sample."""
        return list(islice(cycle(self.results), SAMPLES))


def choose_candidate(
    context: Context, entry: Entry, before: SampleSpec, samples: list[object]
) -> Outcome:
    """Return the first candidate that works on all probe samples, or else on the most."""
    candidates = list_candidates(entry, before)
    if candidates and not entry.options.is_probed:
        return Outcome(candidates[0], [_make_zeros(entry.options.declared)], None)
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
    context: Context, entry: Entry, candidate: Candidate, samples: Sequence[object]
) -> Outcome:
    """Call a copy of the entry's transform on each sample, and record the first error."""
    transform = context.prober.copy(entry.transform)
    chain = Chain([Call(transform, Conversion(), entry.options.declared)], candidate.spec.device)
    convert = Conversion() if candidate.is_as_is else candidate.conversion
    may_hide_work = len(find_adapter(transform).list_kinds(transform) or ()) != 1
    results = []
    error = None
    is_no_op = (
        not entry.options.input
    )  # Whether it may be passing over an input type that we chose.
    with chain.preserving_rng_state(), ScaleCheck(transform) as scales:
        for number in range(_MAX_DRAWS):
            if number >= len(samples) and not (is_no_op and may_hide_work):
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
                if number < len(samples):
                    results.append(result)
    is_suspect = is_no_op and candidate.spec.kind == "numpy"
    if is_suspect and any(find_adapter(part).ignores(part, "numpy") for part in walk(transform)):
        return Outcome(candidate, [], TypeError("torchvision v2 passes over arrays"))

    def call_again() -> list[object]:
        again = []
        for number, sample in enumerate(samples):
            with contextlib.suppress(CallFailed, TypeError):
                given = convert(copy_sample(sample))
                again.append(chain.apply(given, [hash_name(entry.salt, number)]))
        return again

    if results:
        scales.warn(context, entry)
        if candidate.spec.device == CPU:
            check_draws(context, entry, chain, call_again)
    return Outcome(candidate, results, error)


def stays_rescaled(
    context: Context, entry: Entry, before: SampleSpec, candidate: Candidate, after: SampleSpec
) -> bool:
    """Whether the results are still uint8 images that we have scaled to 0..1."""
    was_rescaled = before.encoding == "rescaled" or candidate.conversion.rescale == "to_unit"
    takes_rescaled = was_rescaled and find_adapter(entry.transform).wants_unit_range
    return takes_rescaled and keeps_unit_range(context, entry, candidate.spec, after)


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
