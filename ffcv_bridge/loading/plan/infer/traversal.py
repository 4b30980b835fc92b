"""The entry point of the infer pass, which visits each step once its inputs are inferred."""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence

from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.infer.conversions import to_output_format
from ffcv_bridge.loading.plan.infer.decoding import infer_decoder
from ffcv_bridge.loading.plan.infer.foreign import infer_transform
from ffcv_bridge.loading.plan.infer.joint.alignment import Alignment
from ffcv_bridge.loading.plan.infer.joint.parts import infer_joint
from ffcv_bridge.loading.plan.infer.operations import infer_operation
from ffcv_bridge.loading.steps import Member
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.trees import map_leaves


def infer(graph: Graph, context: Context) -> Graph:
    results: dict[Step, Step] = {}
    alignments = []
    waiting = _group(sorted(graph.steps, key=lambda step: step.entry.number))
    while waiting:
        waiting.remove(group := _pick_ready(waiting, results))
        step = group[0]
        entry = step.entry
        if not step.inputs:
            results[step] = infer_decoder(context, entry)
        elif isinstance(entry.transform, Member):
            alignments.append(Alignment(context, graph, results, group))
            alignments[-1].check_before()
            sources = {member.entry: results[member.source] for member in group}
            inferred = infer_joint(context, sources)
            results |= {member: inferred[member.entry] for member in group}
        elif entry.is_operation:
            results[step] = infer_operation(context, entry, results[step.source])
        else:
            results[step] = infer_transform(context, entry, results[step.source])
    for alignment in alignments:
        alignment.check_after()
    return Graph(map_leaves(lambda step: to_output_format(context, results[step]), graph.outputs))


def _group(steps: Sequence[Step]) -> list[list[Step]]:
    """Group the members of each `Joint`, with a group per view if all of them are inside views."""
    members = [step.entry for step in steps if isinstance(step.entry.transform, Member)]
    spanning = {member.transform.joint for member in members if not member.view}
    groups: dict[Hashable, list[Step]] = defaultdict(list)
    for step in steps:
        owner = step.entry.transform.joint if step.entry in members else step
        groups[owner, () if owner in spanning else step.entry.view].append(step)
    return list(groups.values())


def _pick_ready(waiting: list[list[Step]], known: Container[Step]) -> list[Step]:
    for group in waiting:
        if all(source in known for step in group for source in step.inputs):
            return group
    raise PipelineError(
        f"{waiting[0][0].entry.site} has a circular dependency on another Joint.",
        remedy="Use each Joint once in a list, and several in the same order in all lists.",
    )
