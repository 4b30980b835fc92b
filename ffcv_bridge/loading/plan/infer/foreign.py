"""Inference for foreign transforms: which input type each gets, and what it returns."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from ffcv_bridge.adapters.calling.calls import Call
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.samples import guess_layout
from ffcv_bridge.compiler.ir.spec import SampleSpec
from ffcv_bridge.loading.plan.actions import CallEach
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry, Implied, ParseJson
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.infer.candidates import choose_candidate, stays_rescaled
from ffcv_bridge.loading.plan.infer.checks import check_mask_classes
from ffcv_bridge.loading.plan.infer.conversions import convert
from ffcv_bridge.loading.plan.infer.decoding import find_header_reader, infer_decoder, observe_value
from ffcv_bridge.loading.plan.infer.whole_batch import infer_whole_batch
from ffcv_bridge.loading.steps import Decode
from ffcv_bridge.utils.errors import PipelineError


def infer_foreign(context: Context, entry: Entry, source: Step) -> Step:
    transform = entry.transform
    unit = entry.options.unit
    adapter = find_adapter(transform)
    known = adapter.list_kinds(transform)
    source = observe_source(context, source, is_for_tensors="tensor" in (known or ()))
    output = source.spec.output
    if adapter.mixes_labels(transform):
        raise PipelineError(
            f"{entry.site} mixes labels too.",
            remedy="Make mix = Joint(...) of it, and list mix.image here and mix.labels in the "
            "field of the labels.",
        )
    if unit in ("batch", "list"):
        return infer_whole_batch(context, entry, source, "per_sample=False")
    if unit is None and adapter.mixes_samples(transform):
        return infer_whole_batch(context, entry, source, "it mixes the samples of a batch")
    is_unknown_module = isinstance(transform, torch.nn.Module) and known is None
    is_ffcv_tensor = output.kind == "tensor" and not output.is_foreign
    if unit is None and is_unknown_module and is_ffcv_tensor:
        reason = "a module of unknown origin takes the batch"
        return infer_whole_batch(context, entry, source, reason)
    if source.spec.kind is None and source.spec.is_batch:
        raise PipelineError(
            f"{entry.site} works on samples, but the step before it does not return one array or "
            "tensor.",
            remedy="Wrap it with per_sample=False.",
        )
    return infer_each_sample(context, entry, source)


def observe_source(context: Context, source: Step, is_for_tensors: bool) -> Step:
    """Return a step with the value's observed sample spec, which a foreign transform needs."""
    spec = source.spec
    if spec.is_batch and spec.kind is not None:  # Custom operations often declare inexactly.
        seen = SampleSpec.observe(source.probe[0], spec.layout, spec.output, spec.channels)
        if seen.kind is not None:
            after = replace(spec, container=seen.container, dtype=seen.dtype)
            spec = after.take_shape(seen.shape).update_output(spec)
    if spec.encoding == "float16_bits":
        tensor = spec.arrange(spec.output.as_tensor())
        return convert(context, source, tensor.view_as_float16(), taken_as=spec)
    # If a tensor's shape is ambiguous, a library for tensors takes it as CHW.
    is_guessed_hwc = spec.output.is_guessed and (spec.kind, spec.layout) == ("tensor", "hwc")
    is_ambiguous = is_guessed_hwc and guess_layout(spec.shape, "chw") == "chw"
    if is_ambiguous and is_for_tensors and spec.is_batch:
        spec = replace(spec, layout="chw", output=replace(spec.output, axes="chw"))
    if spec == source.spec:
        return source
    return convert(context, source, spec, taken_as=replace(spec, is_declared=False))


def list_probe_inputs(context: Context, source: Step) -> list[Any]:
    """Return the probe samples as a call will get them."""
    reader = find_header_reader(source)
    return reader.attach(source.probe, context.prober.indices) if reader else list(source.probe)


def infer_each_sample(context: Context, entry: Entry, source: Step) -> Step:
    before = source.spec
    outcome = choose_candidate(context, entry, before, list_probe_inputs(context, source))
    candidate = outcome.candidate
    results = outcome.probe
    check_mask_classes(entry, source.probe, outcome.results)
    is_value = before.output.collation == "objects" and candidate.is_as_is
    if is_value and before.is_laid_out_as(before.as_output()):  # We have converted nothing.
        after = observe_value(results[0])
    else:
        after = before.observe_result(candidate.spec, results[0])
    if stays_rescaled(context, entry, before, candidate, after):
        after = replace(after, output=before.output, encoding="rescaled")
    call = Call(entry.transform, candidate.conversion, entry.options.declared)
    action = CallEach(call, candidate)
    return make_step(entry, [source], action, after, lambda: results, candidate.describe())


def infer_transform(context: Context, entry: Entry, source: Step) -> Step:
    """Infer a listed transform. A first function that takes no parsed value gets the file's bytes.

    JSON has no such fallback: `value[0]` fails on a dict by mistake, but would work on its bytes.
    """
    parser = source.entry.transform if source.entry.is_implied and not source.inputs else None
    try:
        return infer_foreign(context, entry, source)
    except PipelineError as error:
        is_library = find_adapter(entry.transform).list_kinds(entry.transform) is not None
        if is_library or not isinstance(parser, Decode | ParseJson):
            raise
        if isinstance(parser, Decode):
            raw = infer_decoder(context, replace(source.entry, transform=Implied("BytesDecoder")))
            with contextlib.suppress(PipelineError):
                return infer_foreign(context, entry, raw)
        remedy = f"{error.remedy} If it needs the stored bytes, start the list with BytesDecoder()."
        raise PipelineError(error.problem, remedy=remedy) from error.__cause__
