"""Saves trips to the workers, by moving what lies between two calls into their chain.

This is part of the fuse pass. Every step keeps its salt, so no draw and no pixel depends on it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ffcv_bridge.ir.spec import CPU
from ffcv_bridge.plan.actions import CallChain, CallEach, Compiled, OnField, find_shared_picks
from ffcv_bridge.plan.graph import Graph, Step
from ffcv_bridge.runtime.tasks.joint import Pluck, Zip

# A program in a chain is started for each sample, and not once for the batch. That costs about this
# fraction of a sample's trip to a worker.
_PROGRAM_COST = 0.25


def cancel_unzipping(graph: Graph) -> Graph:
    """Keep a Joint's fields in one tuple from one call that takes them all to the next.

    The steps in between then act on the items of that tuple.
    """
    results: dict[Step, Step] = {}

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        results[step] = step.with_inputs(inputs)
        if not isinstance(step.action, Zip):
            return results[step]
        paths = [_trace_back(graph, each) for each in step.inputs]
        starts = [
            path[0].source if path else it for path, it in zip(paths, step.inputs, strict=True)
        ]
        if [each.action for each in starts] != list(map(Pluck, range(len(starts)))):
            return results[step]
        tuples = starts[0].source
        is_same_joint = tuples.entry.origin[:1] == step.entry.origin[:1]
        is_private = all(len(graph.users[each]) == 1 for each in starts)
        if not (is_same_joint and is_private and set(graph.users[tuples]) == set(starts)):
            return results[step]
        last = results[tuples]
        for number, path in enumerate(paths):
            for each in path:
                entry, action = replace(each.entry, picks=()), OnField(number, each)
                last = replace(step, entry=entry, inputs=(last,), action=action, rows=each.rows)
        return last

    return graph.rewrite(rule)


def join_trips(graph: Graph) -> Graph:
    """Make one chain of a run of chains and programs, if the average sample then travels less.

    A chain in a choice gets only the samples that pick it. Joined to others, it gets them all.
    """
    results: dict[Step, Step] = {}

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        results[step] = step.with_inputs(inputs)
        if not (isinstance(step.action, CallChain) and _can_travel(step)):
            return results[step]
        if _leads_to_chain(graph, step):
            return results[step]
        run = [*_trace_back(graph, step.source), step]
        while not isinstance(run[0].action, CallChain):
            del run[0]
        chains = [each.action for each in run if isinstance(each.action, CallChain)]
        trips = sum(_estimate_share(chain.steps) for chain in chains)
        if trips > 1 + _PROGRAM_COST * (len(run) - len(chains)):
            steps = tuple(it for each in run for it in getattr(each.action, "steps", (each,)))
            rows = tuple(row for each in run for row in each.rows)
            first = results[run[0]]
            results[step] = replace(step, inputs=first.inputs, action=CallChain(steps), rows=rows)
        return results[step]

    return graph.rewrite(rule)


def _can_travel(step: Step) -> bool:
    """Whether a worker can run the step as part of a chain."""
    action = step.action
    is_program = isinstance(action, Compiled) and not action.branches and bool(step.inputs)
    if not (is_program or isinstance(action, CallEach | CallChain)):
        return False
    return all(it.spec.device == CPU for it in (step.source, step, *getattr(action, "steps", ())))


def _trace_back(graph: Graph, last: Step) -> list[Step]:
    """Return the longest path that ends with `last`, of steps that can travel and have one user."""
    path: list[Step] = []
    while _can_travel(last) and len(graph.users[last]) == 1:
        path.insert(0, last)
        last = last.source
    return path


def _leads_to_chain(graph: Graph, step: Step) -> bool:
    """Whether a later chain's `_trace_back` includes the step."""
    while len(users := graph.users[step]) == 1 and users[0] and _can_travel(step := users[0]):
        if isinstance(step.action, CallChain):
            return True
    return False


def _estimate_share(steps: Sequence[Step]) -> float:
    """Estimate the fraction of samples that a chain gets."""
    picks = find_shared_picks(steps)
    return math.prod(it.choice.weights[it.option] / sum(it.choice.weights) for it in picks)
