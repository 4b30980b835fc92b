"""Decides whether a step that runs in Python does so on lazy images."""

from dataclasses import replace

from ffcv_bridge.adapters.calling.calls import CallFailed
from ffcv_bridge.adapters.calling.generators import Generators
from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.lazy.log import Log
from ffcv_bridge.lazy.records import Record, TracedCall
from ffcv_bridge.loading.plan.actions import CallEach, Compiled
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.utils.errors import describe_exception
from ffcv_bridge.utils.hashing import hash_name
from ffcv_bridge.utils.trees import copy_sample

_DRAWS = 3  # For each probe sample, so that `explain()` sees most branches.


def trace(context: Context, step: Step, is_worth_it: bool) -> Step:
    """Return a `CallEach` step with its call traced, if that may gain anything.

    The probe samples run through it, to find that out and what `explain()` should say.
    """
    action = step.get_action(CallEach)
    call = action.call
    is_on_cpu = step.spec.device == step.source.spec.device == CPU
    if not is_on_cpu or (not action.fields and Generators(call.transform).is_library_code):
        return step
    traced = TracedCall(**vars(call))
    record = Record([replace(traced, transform=context.prober.copy(call.transform))])
    log = record.logs[0] = Log()
    samples = [*step.source.probe] * _DRAWS if step.entry.options.is_probed else []
    try:
        with record.preserving_rng_state():
            for number, sample in enumerate(samples):
                record.apply(copy_sample(sample), [hash_name(step.entry.salt, number)])
    except CallFailed as failed:
        cause = describe_exception(failed.__cause__ or failed)
        return step.with_reason(f"{step.rows[0].reason}; it fails on lazy values ({cause})")
    # Tracing takes longer than a cheap transform, and would gain nothing for one like A.Lambda.
    if not (is_worth_it or log.has_kernels or _follows_lazy_tensor(step)):
        return step
    own = log.rows.get(step.entry.name)  # The step has a row already.
    rows = [row for row in log.rows.values() if row is not own or not row.reason]
    inner = [replace(step.rows[0], inner=row) for row in rows]
    step = replace(step, action=replace(action, call=traced))
    step = step.with_reason(log.summarise(str(step.rows[0].reason)))
    return replace(step, rows=(step.rows[0], *inner, *step.rows[1:]))


def _follows_lazy_tensor(step: Step) -> bool:
    """The probe samples are real tensors, so they cannot show what a lazy one would gain."""
    source = step.source
    while isinstance(source.action, Compiled) and source.inputs:
        source = source.source
    is_traced = isinstance(source.action, CallEach) and source.action.is_traced
    return step.source.spec.kind == "tensor" and is_traced
