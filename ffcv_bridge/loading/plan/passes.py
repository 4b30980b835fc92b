"""Runs the planning passes in order, and turns the final graph into a schedule."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ffcv_bridge.beton.reading.storage import Storage
from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.loading.plan.actions import Action
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.fuse import fuse
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.infer.decoding import find_file_reader
from ffcv_bridge.loading.plan.infer.traversal import infer
from ffcv_bridge.loading.plan.parse.pipelines import parse
from ffcv_bridge.loading.plan.parse.specs import PipelineSpec
from ffcv_bridge.loading.plan.probing import DatasetProber
from ffcv_bridge.loading.plan.select.selection import select
from ffcv_bridge.loading.plan.synchronize import synchronize
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.runtime.schedule import Schedule, ScheduledStep, Stage
from ffcv_bridge.loading.runtime.tasks.arrange import Arrange
from ffcv_bridge.loading.runtime.tasks.lookup import UploadAndLookUp
from ffcv_bridge.utils.trees import list_leaves
from ffcv_bridge.utils.undoing import Undo

Specs = Mapping[str, PipelineSpec]  # By output.


def run_passes(specs: Specs, context: Context) -> dict[str, Graph]:
    """Return the graph after each pass, by the name of the pass."""
    graphs = {}
    with Undo(), context.resources.planning():
        graph = graphs["parse"] = parse(specs, context.storage.fields if context.storage else {})
        for run_pass in (infer, select, fuse, synchronize):
            graph = graphs[run_pass.__name__] = run_pass(graph, context)
    return graphs


def make_plan(specs: Specs, context: Context) -> Graph:
    """Plan an epoch, using the transforms' current settings."""
    return run_passes(specs, context)["synchronize"]


def make_schedule(graph: Graph) -> Schedule:
    """Group the steps of a synchronized graph by their stage."""
    steps = sorted(graph.steps, key=lambda step: step.stage or 0)
    outputs = list_leaves(graph.outputs)
    last_readers = {source: step for step in steps for source in step.inputs}
    frees: dict[ScheduledStep, list[Step]] = defaultdict(list)
    for source, step in last_readers.items():
        frees[step] += [] if source in outputs else [source]
    uploaded = _find_uploaded(graph)
    groups = itertools.groupby(steps, lambda step: step.stage)
    stages = [Stage(tuple(group), frees, uploaded) for _, group in groups]
    devices = frozenset(step.spec.device for step in steps)
    return Schedule(tuple(stages), graph.outputs, graph.fields, devices)


def make_context(
    specs: Specs,
    storage: Storage,
    resources: Resources,
    batch_size: int,
    eligible: np.ndarray,
    compile: bool,
    skips_damage: bool = False,
) -> Context:
    """Return a context that probes with the first undamaged samples among `eligible`."""
    graph = parse(specs, storage.fields)
    readers = list(filter(None, (find_file_reader(step.entry) for step in graph.steps)))
    prober = DatasetProber(
        resources, batch_size, storage, graph.fields, readers, eligible, skips_damage
    )
    return Context(prober, compile, storage)


def _find_uploaded(graph: Graph) -> frozenset[Step]:
    """Return the steps that copy to a device, and those that feed nothing but such steps.

    Only they may write to pinned memory. A copy from there returns before it has read its source,
    so the user's own `.to(device, non_blocking=True)` would race with the block's reuse.
    """
    found: set[Step] = set()
    for step in reversed(graph.steps):
        if step.spec.device == CPU:
            is_uploaded = all(user in found for user in graph.users[step])
        else:
            is_uploaded = _takes_host_arrays(step.action)
        if is_uploaded:
            found.add(step)
    return frozenset(found)


def _takes_host_arrays(task: Action | None) -> bool:
    if isinstance(task, UploadAndLookUp):
        return True
    return isinstance(task, Arrange) and task.before.kind is not None and task.before.device == CPU
