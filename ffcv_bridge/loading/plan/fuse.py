"""The fourth pass: merges consecutive steps that can be one task."""

from dataclasses import replace

from ffcv_bridge.compiler.ir.spec import SampleSpec
from ffcv_bridge.loading.plan.actions import Action, CallChain, CallEach, Compiled, start_program
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.device_tables import move_tables
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.worker_calls import join_worker_calls
from ffcv_bridge.loading.runtime.tasks.arrange import GetItem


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
