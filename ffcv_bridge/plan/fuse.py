"""The fourth pass: merges consecutive steps that can be one task."""

from dataclasses import replace
from typing import Any

from ffcv_bridge.ir.spec import UNKNOWN
from ffcv_bridge.plan.actions import CallChain, CallEach, Compiled, start_program
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.graph import Graph, Step
from ffcv_bridge.runtime.tasks.arrange import GetItem
from ffcv_bridge.runtime.tasks.joint import Pluck, Zip


def fuse(graph: Graph, context: Context) -> Graph:
    return _fuse_traced(_fuse_branches(_fuse_chains(_cancel_unzipping(graph))))


def _cancel_unzipping(graph: Graph) -> Graph:
    """Remove a Joint's unzip that is directly followed by a zip, to stay in one worker."""

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        plucks = [Pluck(number) for number in range(len(inputs))]
        if isinstance(step.action, Zip) and [each.action for each in inputs] == plucks:
            tuples = step.source.source
            is_same_joint = tuples.entry.origin[:1] == step.entry.origin[:1]
            if is_same_joint and set(graph.users[tuples]) == set(step.inputs):
                return inputs[0].source
        return step.with_inputs(inputs)

    return graph.rewrite(rule)


def _merge(before: Step, step: Step, action: Any) -> Step:
    return replace(step, inputs=before.inputs, action=action, rows=before.rows + step.rows)


def _fuse_chains(graph: Graph) -> Graph:
    """Consecutive compiled steps become one program, and consecutive calls one chain."""

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        action = step.action
        if isinstance(action, Compiled) and action.continues:
            reading = inputs[0].action.reading + action.reading
            return _merge(inputs[0], step, replace(action, reading=reading, continues=False))
        if not isinstance(action, CallEach):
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
        branches = [each for each in users if each and isinstance(each.action, Compiled)]
        if not (isinstance(step.action, Compiled) and branches and len(users) > 1):
            return step.with_inputs(inputs)
        ends = [(each.action.builder, each.spec) for each in branches]
        if len(branches) < len(users):  # An uncompiled step or an output needs the image too.
            ends.append((start_program(step).builder, step.spec))
        action = replace(step.action, branches=tuple(ends))
        both = (replace(step, inputs=inputs, action=action, spec=UNKNOWN),)
        for number, branch in enumerate(branches):
            absorbed[branch] = replace(branch, inputs=both, action=GetItem(number))
        return replace(step, inputs=both, action=GetItem(len(branches)), rows=())

    return graph.rewrite(rule)


def _fuse_traced(graph: Graph) -> Graph:
    """Move a program that follows traced code into its chain, and then any calls after that.

    The image then stays lazy: a crop still narrows the decoding, and no pixels travel in between.
    """

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        action, before = step.action, inputs[0] if len(inputs) == 1 else None
        if before and isinstance(before.action, CallChain) and len(graph.users[step.source]) == 1:
            steps, last = before.action.steps, before.action.steps[-1].action
            if (
                isinstance(last, Compiled)
                and isinstance(action, CallChain)
                and not step.entry.picks
            ):
                return _merge(before, step, CallChain((*steps, *action.steps)))
            is_traced = isinstance(last, CallEach) and last.is_traced and not before.entry.picks
            is_program = isinstance(action, Compiled) and not action.branches
            if is_traced and is_program and not step.entry.picks:
                return _merge(before, step, CallChain((*steps, step)))
        return step.with_inputs(inputs)

    return graph.rewrite(rule)
