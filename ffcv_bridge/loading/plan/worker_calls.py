"""Saves worker calls, by moving what lies between two Python steps into their chain.

This is part of the fuse pass. It decides from the choices' weights, never from timing.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.loading.plan.actions import (
    CallChain,
    CallEach,
    Compiled,
    find_shared_picks,
    list_chained,
)
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.select.selection import leave_to_library

# A program in a chain is started for each sample, and not once for the batch. That costs about this
# fraction of a sample's worker call.
_PROGRAM_COST = 0.25
_TINY_PIXELS = 48 * 48  # Up to this size, a library crops or flips sooner than a program starts.
_TOO_SMALL = "its library is faster on tiny images, between two Python steps"


def join_worker_calls(graph: Graph) -> Graph:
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
        chains = [member.action for member in run if isinstance(member.action, CallChain)]
        worker_calls = sum(_estimate_share(chain.steps) for chain in chains)
        if worker_calls > 1 + _PROGRAM_COST * (len(run) - len(chains)):
            run[1:-1] = map(_leave_to_library, run[1:-1])
            steps = tuple(inner for outer in run for inner in list_chained(outer))
            rows = tuple(row for member in run for row in member.rows)
            first = results[run[0]]
            results[step] = replace(step, inputs=first.inputs, action=CallChain(steps), rows=rows)
        return results[step]

    return graph.rewrite(rule)


def _leave_to_library(step: Step) -> Step:
    """Starting a program takes longer than its library needs to flip or crop a tiny image."""
    action = step.action
    sides = step.source.spec.size
    if not (isinstance(action, Compiled) and action.replaced and all(sides)):
        return step
    is_cheap = all(isinstance(effect, d.Crop | d.Flip) for effect in d.list_effects(action.reading))
    if not is_cheap or math.prod(sides) > _TINY_PIXELS:
        return step
    calls = tuple(
        leave_to_library(replaced, _TOO_SMALL, draws=True) for replaced in action.replaced
    )
    rows = tuple(row for call in calls for row in call.rows)
    return replace(step, action=CallChain(calls), rows=rows)


def _can_travel(step: Step) -> bool:
    """Whether a worker can run the step as part of a chain."""
    action = step.action
    is_program = isinstance(action, Compiled) and not action.branches and bool(step.inputs)
    if not (is_program or isinstance(action, CallEach | CallChain)):
        return False
    return all(member.spec.device == CPU for member in (step.source, step, *list_chained(step)))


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
    return math.prod(pick.choice.weights[pick.option] / sum(pick.choice.weights) for pick in picks)
