"""Decides whether a step that is the user's own code runs on a lazy image."""

import contextlib
from dataclasses import replace

from ffcv_bridge.calling.calls import CallFailed
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.calling.generators import Generators
from ffcv_bridge.hashing import hash_name
from ffcv_bridge.ir.samples import find_kind
from ffcv_bridge.ir.spec import CPU
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.graph import Step
from ffcv_bridge.tracing.chains import TracedCall, TracedChain
from ffcv_bridge.tracing.lazy_image import find_node, fits_kernels, make_lazy
from ffcv_bridge.tracing.log import Log
from ffcv_bridge.trees import copy_sample


def trace(context: Context, step: Step, lazy_input: bool) -> Step:
    """Return a `CallEach` step with its call traced, if it gets a lazy image or holds transforms.

    The probe samples then run through it, only to find out what `explain()` should say.
    """
    action, call = step.action, step.action.call
    is_on_cpu = step.spec.device == step.source.spec.device == CPU
    if not is_on_cpu or Generators(call.transform).is_library_code:
        return step
    traced = TracedCall(**vars(call), differences=context.differences)
    is_as_is = action.candidate is not None and action.candidate.is_as_is
    probed = replace(traced, transform=context.prober.copy(call.transform))
    chain = TracedChain([replace(probed, conversion=Conversion()) if is_as_is else probed])
    tracer, log = chain.tracers[0], chain.logs.setdefault(0, Log())
    if not (lazy_input or tracer.has_replacements):
        return step
    with chain.preserving_rng_state():
        for number, sample in enumerate(step.source.probe if action.was_probed else ()):
            with contextlib.suppress(CallFailed):
                is_lazy = lazy_input and find_kind(sample) == "pil" and fits_kernels(sample)
                sample = make_lazy(find_node(sample)) if is_lazy else copy_sample(sample)
                chain.apply(sample, [hash_name(step.entry.salt, number)])
    tracer.plan(log)
    # The step has a row already. A subclass gets a second one if its library's part is compiled.
    for own in tracer.stand_ins.values():
        cls, row = type(own.original), log.rows.get(own.number)
        is_step = isinstance(step.entry.transform, cls) or cls.__name__ == step.entry.name
        if row and is_step and (row.reason or type(step.entry.transform) is own.base):
            del log.rows[own.number]
    inner = [replace(step.rows[0], inner=row) for row in sorted(log.rows.values())]
    reason = log.summarise(str(step.rows[0].reason))
    # Tracing takes longer than a cheap transform, and would gain nothing for one like A.Lambda.
    if lazy_input or inner or tracer.may_compile:
        step = replace(step, action=replace(action, call=traced))
    step = step.with_reason(reason)
    return replace(step, rows=(step.rows[0], *inner, *step.rows[1:]))
