"""Reuses a plan in later epochs. Planning takes 10 to 150 ms, which a short epoch would notice.

A plan is reused while the pipelines' state is the same. The user's own code may depend on more than
its state, so no result rests on that comparison. Such code is sent to the workers afresh, and is
run on the probe samples, whose results must be those that the plan was made for.
"""

from dataclasses import dataclass, replace

import torch

from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.passes import Specs, make_plan
from ffcv_bridge.loading.plan.snapshots import Snapshot, take_snapshot
from ffcv_bridge.loading.runtime.tasks.picked import RunIfPicked
from ffcv_bridge.loading.runtime.tasks.python import CallInWorkers
from ffcv_bridge.loading.workers.pool import PickledChain


@dataclass(frozen=True)
class _Kept:
    context: Context
    snapshot: Snapshot
    graph: Graph


class PlanCache:
    """Remembers the last plan, unless it calls a transform in the main process."""

    _last: _Kept | None = None

    def plan(self, specs: Specs, context: Context, recompile: bool) -> Graph:
        """With `recompile`, custom operations generate their code again."""
        identities = [id(step) for spec in specs.values() for step in spec.transforms]
        snapshot = take_snapshot((specs, identities, str(torch.get_default_dtype())))
        last = self._last
        if recompile:
            context.code.clear()
        elif last and last.context is context and last.snapshot == snapshot:
            with context.resources.planning():
                if graph := _resend_calls(last.graph, context):
                    return graph
        self._last = None
        context.baselines.clear()
        graph = make_plan(specs, context)
        if snapshot and _can_reuse(graph, context, snapshot):
            self._last = _Kept(context, snapshot, graph)
        else:
            context.baselines.clear()
        return graph


def _find_calls(step: Step) -> CallInWorkers | None:
    task = step.action.task if isinstance(step.action, RunIfPicked) else step.action
    return task if isinstance(task, CallInWorkers) else None


def _can_reuse(graph: Graph, context: Context, snapshot: Snapshot) -> bool:
    """Whether all of the user's own code is called in workers, and has a baseline."""
    called: list[object] = []
    others: list[object] = []
    for step in graph.steps:
        if (calls := _find_calls(step)) and calls.chain not in context.baselines:
            return False
        for row in step.rows:
            is_call = row.reason is not None and bool(step.inputs)  # A decoder has no inputs.
            if is_call and not calls:
                return False
            (called if is_call else others).append(row.entry.transform)
    if not snapshot.own_code:
        return True
    inside = take_snapshot(called)
    outside = take_snapshot(others)
    if inside is None or outside is None:
        return False
    return inside.own_code == snapshot.own_code and not outside.own_code


def _resend_calls(graph: Graph, context: Context) -> Graph | None:
    """Return the graph with its calls as they are now, or None if any behaves differently."""
    chains: dict[PickledChain, PickledChain] = {}
    for calls in filter(None, map(_find_calls, graph.steps)):
        if (chain := context.baselines[calls.chain].resend(context)) is None:
            return None
        chains[calls.chain] = chain

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        if (calls := _find_calls(step)) is None:
            return step.with_inputs(inputs)
        task = replace(calls, chain=chains[calls.chain])
        action = replace(step.action, task=task) if isinstance(step.action, RunIfPicked) else task
        return replace(step, inputs=inputs, action=action)

    return graph.rewrite(rule) if chains else graph
