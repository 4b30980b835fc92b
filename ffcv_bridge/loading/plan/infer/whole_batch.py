"""Inference for a foreign transform that takes the whole batch."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from ffcv_bridge.adapters.calling.calls import Call, Chain, DeclaredResult, isolate
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.samples import NATURAL_LAYOUT, find_kind
from ffcv_bridge.compiler.ir.spec import Array, OutputFormat, SampleSpec, Tensor
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.infer.choosing import keeps_unit_range
from ffcv_bridge.loading.plan.infer.conversions import (
    allow_lists,
    arrange,
    to_list,
    to_output_format,
)
from ffcv_bridge.loading.plan.infer.lists import wants_list
from ffcv_bridge.loading.plan.infer.repeats import check_draws
from ffcv_bridge.loading.plan.infer.scales import ScaleCheck
from ffcv_bridge.loading.plan.probing import SAMPLES, equalize_sizes
from ffcv_bridge.loading.runtime.tasks.arrange import Arrange
from ffcv_bridge.loading.runtime.tasks.python import CallOnBatch
from ffcv_bridge.utils.errors import PipelineError


def infer_whole_batch(context: Context, entry: Entry, source: Step, reason: str) -> Step:
    """The user's own function gets either a list or a stacked batch, the same for all batches."""
    unit = entry.options.unit
    is_known = find_adapter(entry.transform).list_kinds(entry.transform) is not None
    if unit is None or (is_known and unit == "batch"):
        return _infer_call(context, entry, _convert_batch(context, entry, source), reason)
    try:
        stacked = _convert_batch(context, entry, source)
    except PipelineError:  # The samples cannot be collated.
        return _infer_call(context, entry, to_list(context, source), reason)
    listed = to_list(context, allow_lists(stacked) if source.spec.kind else source)
    if unit == "list":
        return _infer_call(context, entry, listed, reason)
    samples = _skip_conversions(source)
    may_differ = not (samples.spec.is_batch or samples.spec.is_declared)
    if may_differ and wants_list(context, entry, samples, stacked, listed):
        with contextlib.suppress(PipelineError):
            return _infer_call(context, entry, listed, reason)
    try:
        return _infer_call(context, entry, stacked, reason)
    except PipelineError:
        with contextlib.suppress(PipelineError):
            return _infer_call(context, entry, listed, reason)
        raise


def _skip_conversions(step: Step) -> Step:
    """Return the step whose samples were last seen before anything stacked them."""
    while isinstance(step.action, Arrange):
        step = step.source
    return step


def _infer_call(context: Context, entry: Entry, source: Step, reason: str) -> Step:
    adapter = find_adapter(entry.transform)
    before = source.spec
    rescales = adapter.wants_unit_range and before.is_uint8_image
    conversion = Conversion("tensor", None, "to_unit") if rescales else Conversion()

    transform = context.prober.copy(entry.transform)
    chain = Chain([Call(transform, conversion)], before.device)
    probe_task = CallOnBatch(entry.site, chain, None)
    generators = chain.generators
    with chain.preserving_rng_state(), ScaleCheck(transform) as scales:
        states = generators.read_states()
        result = context.prober.run(probe_task, equalize_sizes(source.probe), full_batch=True)
        # Code that mentions an RNG may draw only for some batches.
        draws = (
            generators.have_advanced(states) or generators.mentions_rng or generators.adopt_new()
        )
    scales.warn(context, entry)
    if generators.mentions_rng:
        keyed = replace(probe_task, salt=entry.salt)
        batch = equalize_sizes(source.probe)
        check_draws(
            context, entry, chain, lambda: context.prober.run(keyed, batch, full_batch=True)
        )

    calls = [Call(isolate(entry.transform), conversion)]
    after = _observe(entry, before, result)
    if rescales and keeps_unit_range(context, entry, before, after, (SAMPLES,)):
        calls.append(Call(torch.nn.Identity(), Conversion("tensor", None, "to_uint8"), draws=False))
        result = calls[-1].conversion(result)
        after = _observe(entry, before, result)

    is_keyed = draws and context.storage is not None
    task = CallOnBatch(entry.site, Chain(calls, before.device), entry.salt if is_keyed else None)
    given = f"a {'list' if isinstance(source.probe, list) else 'batch'}: {before}"
    return make_step(entry, [source], task, after, lambda: result, given, reason)


def _convert_batch(context: Context, entry: Entry, source: Step) -> Step:
    """Pass the batch in its output format, unless the transform is known to need another."""
    source = to_output_format(context, source)
    transform = entry.transform
    spec = source.spec
    wanted = entry.options.input
    is_for_tensors = "tensor" in (find_adapter(transform).list_kinds(transform) or ())
    if is_for_tensors or (isinstance(transform, torch.nn.Module) and spec.kind == "numpy"):
        wanted = wanted or "tensor"
    if wanted is None or spec.kind is None or spec.output.is_ragged:
        return source
    container = Tensor(spec.device) if wanted == "tensor" else Array()
    layout = NATURAL_LAYOUT[wanted] if len(spec.shape) == 3 else None
    return arrange(context, source, OutputFormat(container, layout))


def _observe(entry: Entry, before: SampleSpec, result: Any) -> SampleSpec:
    if find_kind(result) not in ("numpy", "tensor") or not result.ndim:
        if entry.options.declared != DeclaredResult():
            problem = f"{entry.site}: wrap() was told a shape or a dtype, but it returned no batch."
            raise PipelineError(problem, remedy="Return one array or tensor, or drop that keyword.")
        return SampleSpec(output=before.output, is_batch=True)
    try:
        entry.options.declared.check(result[0, ...])
    except ValueError as error:
        remedy = "Correct that keyword, or drop it."
        raise PipelineError(f"{entry.site}: {error}.", remedy=remedy) from None
    if before.output.is_ragged:
        before = replace(before, output=replace(before.output, collation="stacked"))
    after = replace(before.observe_result(before, result[0, ...]), is_batch=True)
    if before.output.kind == after.kind == "tensor":  # As in FFCV, even if the axes changed.
        return replace(after, output=before.output).update_output(before)
    return after
