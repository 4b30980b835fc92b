"""Inference for a foreign transform that takes the whole batch."""

from dataclasses import replace
from typing import Any

import torch

from ffcv_bridge.adapters.calls import Call, Chain, isolate
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.samples import NATURAL_LAYOUT, Conversion, find_kind
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.plan.forms import CPU, Form, Home
from ffcv_bridge.plan.infer.attempts import keeps_unit_range
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.infer.repeats import watch_draws
from ffcv_bridge.plan.infer.scales import ScaleWatch
from ffcv_bridge.plan.infer.trials import SAMPLES, make_alike
from ffcv_bridge.plan.read.nodes import Node
from ffcv_bridge.plan.steps import Ready, Step
from ffcv_bridge.tasks.python import CallOnBatch


def infer_whole_batch(
    draft: Draft, node: Node, source: Step, reason: str, takes_any_count: bool = False
) -> Step:
    context, adapter = draft.context, find_adapter(node.transform)
    source = _hand_batch(draft, node, source)
    before = source.form
    rescales = adapter.wants_unit_range and before.is_uint8_image
    conversion = Conversion("tensor", None, "to_unit") if rescales else Conversion()

    transform = context.trials.copy(node.transform)
    chain = Chain([Call(transform, conversion)], before.device)
    trial, (generators,) = CallOnBatch(node.site, chain, None), chain.generators
    with chain.leaving_no_trace(), ScaleWatch(transform) as watch:
        states = generators.read_states()
        result = context.trials.run(trial, make_alike(source.trial), in_full=not takes_any_count)
        # Code that names a draw may make it only for some batches.
        draws = generators.have_moved(states) or generators.names_a_draw or generators.adopt_new()
    watch.warn(context, node)
    if generators.names_a_draw:
        keyed, batch = replace(trial, salt=node.salt), make_alike(source.trial)
        watch_draws(context, node, chain, lambda: context.trials.run(keyed, batch, in_full=True))

    calls = [Call(isolate(node.transform), conversion)]
    after = _observe(node, before, result)
    if rescales and keeps_unit_range(context, node, before, after, (SAMPLES,)):
        calls.append(
            Call(torch.nn.Identity(), Conversion("tensor", None, "to_levels"), draws=False)
        )
        result = calls[-1].conversion(result)
        after = _observe(node, before, result)

    # Only the caller's thread can lend its generators out and put them back unnoticed.
    is_keyed = draws and context.storage is not None
    task = CallOnBatch(node.site, Chain(calls, before.device), node.salt if is_keyed else None)
    action = Ready(task, "caller" if is_keyed else "stage", reason)
    return draft.add(node, source, action, after, lambda: result, f"a batch: {before}")


def _hand_batch(draft: Draft, node: Node, source: Step) -> Step:
    """The batch is handed over as it is held, unless the transform is known to want otherwise."""
    source, transform = draft.bring_home(source), node.transform
    form, wanted = source.form, node.options.input
    is_for_tensors = "tensor" in (find_adapter(transform).list_kinds(transform) or ())
    if is_for_tensors or (isinstance(transform, torch.nn.Module) and form.kind == "numpy"):
        wanted = wanted or "tensor"
    if wanted is None or form.kind is None or form.home.is_ragged:
        return source
    kind: Any = wanted
    layout = NATURAL_LAYOUT[wanted] if len(form.shape) == 3 else None
    return draft.arrange(source, Home(kind, layout, form.device if kind == "tensor" else CPU))


def _observe(node: Node, before: Form, result: Any) -> Form:
    if find_kind(result) not in ("numpy", "tensor") or not result.ndim:
        return Form(None, None, (), None, before.home, is_batch=True)
    try:
        node.options.promise.check(result[0, ...])
    except ValueError as error:
        raise PipelineError(f"{node.site}: {error}. Correct that keyword, or drop it.") from None
    before = replace(before, home=replace(before.home, is_ragged=False))
    after = replace(before.observe_result(before, result[0, ...]), is_batch=True)
    if before.home.kind == after.kind == "tensor":  # As in FFCV, whatever it did to the axes.
        return replace(after, home=before.home).move_home(before)
    return after
