"""The fourth pass: merges consecutive steps that can be one task."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import CPU, SampleSpec
from ffcv_bridge.loading.plan.actions import (
    Action,
    CallChain,
    CallEach,
    Compiled,
    find_shared_picks,
    list_chained,
    start_program,
)
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.device_tables import move_tables
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.select.selection import leave_to_library
from ffcv_bridge.loading.runtime.tasks.arrange import GetItem

# A program in a chain is started for each sample, and not once for the batch. That costs about this
# fraction of a sample's worker call.
_PROGRAM_COST = 0.25
_TINY_PIXELS = 48 * 48  # Up to this size, a library crops or flips sooner than a program starts.
_TOO_SMALL = "its library is faster on tiny images, between two Python steps"


def fuse(graph: Graph, context: Context) -> Graph:
    graph = _fuse_calls(_fuse_branches(_fuse_programs(graph)))
    # Inside a stock FFCV loader, chains get no keys, which programs would need.
    return graph if context.storage is None else move_tables(_fuse_traced(join_worker_calls(graph)))


def _merge(before: Step, step: Step, action: Action) -> Step:
    return replace(step, inputs=before.inputs, action=action, rows=before.rows + step.rows)


def _fuse_programs(graph: Graph) -> Graph:
    """Consecutive compiled steps become one program."""

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        action = step.action
        if isinstance(action, Compiled) and action.continues:
            reading = inputs[0].get_action(Compiled).reading + action.reading
            return _merge(inputs[0], step, replace(action, reading=reading, continues=False))
        return step.with_inputs(inputs)

    return graph.rewrite(rule)


def _fuse_calls(graph: Graph) -> Graph:
    """Consecutive calls become one chain."""

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        if not isinstance(step.action, CallEach):
            return step.with_inputs(inputs)
        (before,) = inputs
        is_private = len(graph.users[step.source]) == 1 and before.entry.picks == step.entry.picks
        if isinstance(before.action, CallChain) and is_private:
            return _merge(before, step, CallChain((*before.action.steps, step)))
        return replace(step, inputs=inputs, action=CallChain((step,)))

    return graph.rewrite(rule)


def _fuse_branches(graph: Graph) -> Graph:
    """Merge programs that start from one program's result, as views do, into that program."""
    absorbed: dict[Step, Step] = {}

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        if step in absorbed:
            return absorbed[step]
        users = graph.users[step]
        branches = [user for user in users if user and isinstance(user.action, Compiled)]
        if not (isinstance(step.action, Compiled) and branches and len(users) > 1):
            return step.with_inputs(inputs)
        ends = [(branch.get_action(Compiled), branch.spec) for branch in branches]
        if len(branches) < len(users):  # An uncompiled step or an output needs the image too.
            ends.append((start_program(step), step.spec))
        action = replace(step.action, branches=tuple(ends))
        both = (replace(step, inputs=inputs, action=action, spec=SampleSpec()),)
        for number, branch in enumerate(branches):
            absorbed[branch] = replace(branch, inputs=both, action=GetItem(number))
        return replace(step, inputs=both, action=GetItem(len(branches)), rows=())

    return graph.rewrite(rule)


def _fuse_traced(graph: Graph) -> Graph:
    """Move a program that follows traced code into its chain.

    The image then stays lazy: a crop still narrows the decoding, and no pixels travel in between.
    """

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        action = step.action
        before = inputs[0] if len(inputs) == 1 else None
        if before and isinstance(before.action, CallChain) and len(graph.users[step.source]) == 1:
            steps = before.action.steps
            last = before.action.steps[-1].action
            is_traced = isinstance(last, CallEach) and last.is_traced and not before.entry.picks
            is_program = isinstance(action, Compiled) and not action.branches
            if is_traced and is_program and not step.entry.picks:
                return _merge(before, step, CallChain((*steps, step)))
        return step.with_inputs(inputs)

    return graph.rewrite(rule)


def join_worker_calls(graph: Graph) -> Graph:
    """Make one chain of a run of chains and programs, if the average sample then travels less.

    A chain in a choice gets only the samples that pick it. Joined to others, it gets them all. The
    estimate comes from the choices' weights, never from timing.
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
            run[1:-1] = map(_call_if_tiny, run[1:-1])
            steps = tuple(inner for outer in run for inner in list_chained(outer))
            rows = tuple(row for member in run for row in member.rows)
            first = results[run[0]]
            results[step] = replace(step, inputs=first.inputs, action=CallChain(steps), rows=rows)
        return results[step]

    return graph.rewrite(rule)


def _call_if_tiny(step: Step) -> Step:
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
