"""The passes, in order."""

from collections.abc import Mapping
from typing import Any

from ffcv_bridge.plan.draft import Context, Draft
from ffcv_bridge.plan.explain import Plan, explain
from ffcv_bridge.plan.infer import infer
from ffcv_bridge.plan.lower import lower
from ffcv_bridge.plan.read import read
from ffcv_bridge.plan.synchronize import Schedule, synchronize
from ffcv_bridge.runtime.resources import Resources
from ffcv_bridge.runtime.slots import list_leaves, map_leaves


def make_schedule(
    specs: Mapping[str, Any], context: Context, resources: Resources
) -> tuple[Schedule, Plan]:
    """Plan an epoch, from the transforms as they are now."""
    assert context.storage is not None
    forest = read(specs, context.storage.fields)
    draft = Draft(context)
    ends = list_leaves(forest.outputs)
    outputs = infer(draft, forest.nodes, [end.node for end in ends])
    lowered = lower(draft.steps, outputs, context, resources)
    stages = synchronize(lowered.units, lowered.outputs)

    fields = dict.fromkeys(node.stored for node in forest.nodes if node.stored is not None)
    devices = frozenset(step.form.device for step in draft.steps)
    numbers = dict(zip(ends, lowered.outputs, strict=True))
    schedule = Schedule(stages, map_leaves(numbers.get, forest.outputs), tuple(fields), devices)
    return schedule, explain(draft.steps, lowered.reasons)
