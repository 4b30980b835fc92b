"""Inference for a foreign transform that takes the whole batch.

A function of the user's gets either a list of samples or a stacked batch. The choice holds for
every batch, so it cannot depend on whether a batch's sizes happen to agree.
"""

from dataclasses import replace
from typing import Any

import torch

from ffcv_bridge.adapters.calling.calls import Call, Chain, DeclaredResult, isolate
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.samples import NATURAL_LAYOUT, find_kind
from ffcv_bridge.compiler.ir.spec import Array, OutputFormat, SampleSpec, Tensor
from ffcv_bridge.loading.plan.comparing import are_close
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.infer.candidates import keeps_unit_range
from ffcv_bridge.loading.plan.infer.checks import ScaleCheck, check_draws
from ffcv_bridge.loading.plan.infer.conversions import (
    allow_lists,
    arrange,
    to_list,
    to_output_format,
)
from ffcv_bridge.loading.plan.probing import SAMPLES, are_alike, equalize_sizes
from ffcv_bridge.loading.runtime.tasks.arrange import Arrange
from ffcv_bridge.loading.runtime.tasks.python import CallOnBatch
from ffcv_bridge.utils.errors import PipelineError

_COUNT = 7  # Unlikely to be a number of channels, of views or of keys as well.
_FAILED = object()


def infer_whole_batch(context: Context, entry: Entry, source: Step, reason: str) -> Step:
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
    prefers_list = may_differ and _wants_list(context, entry, samples, stacked, listed)
    errors = {}
    for given in (listed, stacked) if prefers_list else (stacked, listed):
        try:
            return _infer_call(context, entry, given, reason)
        except PipelineError as error:
            errors[given] = error
    raise errors[stacked]


def _skip_conversions(step: Step) -> Step:
    """Return the step whose samples were last seen before anything stacked them."""
    while isinstance(step.action, Arrange):
        step = step.source
    return step


def choose_batch_conversion(transform: object, before: SampleSpec) -> Conversion:
    """A batch is passed as it is, except to a library that needs images in 0..1."""
    rescales = find_adapter(transform).wants_unit_range and before.is_uint8_image
    return Conversion("tensor", None, "to_unit") if rescales else Conversion()


def _infer_call(context: Context, entry: Entry, source: Step, reason: str) -> Step:
    before = source.spec
    conversion = choose_batch_conversion(entry.transform, before)

    transform = context.prober.copy(entry.transform)
    chain = Chain([Call(transform, conversion)], before.device)
    generators = chain.generators

    def call(salt: int | None) -> object:
        task = CallOnBatch(entry.site, chain, salt)
        return context.prober.run(task, equalize_sizes(source.probe), full_batch=True)

    with chain.preserving_rng_state(), ScaleCheck(transform) as scales:
        states = generators.read_states()
        result = call(None)
        # Code that mentions an RNG may draw only for some batches.
        draws = generators.have_advanced(states) or generators.mentions_rng
        draws = draws or generators.adopt_new()
    scales.warn(context, entry)
    if generators.mentions_rng:
        check_draws(context, entry, chain, lambda: call(entry.salt))

    calls = [Call(isolate(entry.transform), conversion)]
    after = _observe(entry, before, result)
    if conversion.rescale and keeps_unit_range(context, entry, before, after, (SAMPLES,)):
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


def _wants_list(context: Context, entry: Entry, source: Step, stacked: Step, listed: Step) -> bool:
    """Call the function both ways. `stacked` and `listed` hold the samples of `source`."""
    if (of_list := _try(context, entry, listed)) is _FAILED:
        return False
    if (of_stack := _try(context, entry, stacked)) is _FAILED:
        return True
    if _has_rows(of_stack) and not _has_rows(of_list):  # As with `batch * 2`, or `views[0]`.
        return False
    # A stacked dict or tuple has lost the samples: iterating over it gives its keys or its parts.
    are_nested = isinstance(stacked.probe, dict | tuple)
    return are_nested or not are_alike(source.probe) or are_close(of_list, of_stack)


def _try(context: Context, entry: Entry, step: Step) -> object:
    chain = Chain([Call(context.prober.copy(entry.transform), Conversion())], step.spec.device)
    try:
        with chain.preserving_rng_state():
            task = CallOnBatch(entry.site, chain, entry.salt)
            return context.prober.run_on(_COUNT, task, equalize_sizes(step.probe))
    except PipelineError:
        return _FAILED


def _has_rows(result: Any) -> bool:
    """Whether the result has an entry for each sample."""
    if isinstance(result, dict | tuple):
        return all(map(_has_rows, result.values() if isinstance(result, dict) else result))
    if kind := find_kind(result):
        return kind != "pil" and result.shape[:1] == (_COUNT,)
    return not isinstance(result, list) or len(result) == _COUNT
