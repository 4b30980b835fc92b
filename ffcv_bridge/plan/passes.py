"""The passes, in order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ffcv_bridge.dataset.storage import Storage, StoredField
from ffcv_bridge.plan.entries import Forest
from ffcv_bridge.plan.explain import Plan, explain
from ffcv_bridge.plan.graph import Step
from ffcv_bridge.plan.infer.conversions import Context, Draft
from ffcv_bridge.plan.infer.decoding import find_file_reader
from ffcv_bridge.plan.infer.traversal import infer
from ffcv_bridge.plan.parse.pipelines import read
from ffcv_bridge.plan.probing import DatasetProber
from ffcv_bridge.plan.synchronize import Schedule, synchronize
from ffcv_bridge.plan.units import lower
from ffcv_bridge.runtime.resources import Resources
from ffcv_bridge.trees import list_leaves, map_leaves


def make_schedule(
    specs: Mapping[str, Any], context: Context, resources: Resources
) -> tuple[Schedule, Plan]:
    """Plan an epoch, from the transforms as they are now."""
    assert isinstance(context.prober, DatasetProber)
    with resources.planning():
        forest, steps, outputs = read_and_infer(specs, context)
        lowered = lower(steps, outputs, context, resources)
    context.prober.forget_large_images()
    stages = synchronize(lowered.units, lowered.outputs)

    devices = frozenset(step.spec.device for step in steps)
    numbers = dict(zip(list_leaves(forest.outputs), lowered.outputs, strict=True))
    schedule = Schedule(
        stages, map_leaves(numbers.get, forest.outputs), list_fields(forest), devices
    )
    return schedule, explain(steps, lowered.reasons)


def read_and_infer(
    specs: Mapping[str, Any], context: Context
) -> tuple[Forest, list[Step], list[Step]]:
    """Return the nodes, all steps, and those that make the outputs."""
    assert context.storage is not None
    forest, draft = read(specs, context.storage.fields), Draft(context)
    outputs = infer(draft, forest.entries, [end.entry for end in list_leaves(forest.outputs)])
    return forest, draft.steps, outputs


def list_fields(forest: Forest) -> tuple[StoredField, ...]:
    return tuple(
        dict.fromkeys(entry.stored for entry in forest.entries if entry.stored is not None)
    )


def make_context(
    specs: Mapping[str, Any],
    storage: Storage,
    resources: Resources,
    batch_size: int,
    candidates: np.ndarray,
    compile: bool,
    skips_damage: bool = False,
) -> Context:
    """Trials will run on the first sound samples among `candidates`."""
    forest = read(specs, storage.fields)
    readers = list(filter(None, map(find_file_reader, forest.entries)))
    fields = list_fields(forest)
    prober = DatasetProber(
        resources, batch_size, storage, fields, readers, candidates, skips_damage
    )
    return Context(prober, resources.threads.count, compile, storage)
