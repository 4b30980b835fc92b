"""Infers each node once its parents are known."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from ffcv_bridge.errors import PipelineError
from ffcv_bridge.joint import Member
from ffcv_bridge.plan.infer.decoding import infer_decoder
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.infer.foreign import infer_foreign
from ffcv_bridge.plan.infer.joint.parts import infer_joint
from ffcv_bridge.plan.infer.operations import infer_operation
from ffcv_bridge.plan.read.nodes import Node
from ffcv_bridge.plan.steps import Step


def infer(
    draft: Draft, nodes: Sequence[Node], outputs: Sequence[Node], given: Step | None = None
) -> list[Step]:
    """Add the steps of `nodes` to `draft`, and return those that make the `outputs`.

    `given` stands for a parent that is not among the nodes.
    """
    children = defaultdict(list)
    for node in nodes:
        children[node.parent].append(node)
    results: dict[Node | None, Step] = {} if given is None else {given.node: given}
    waiting = _group(nodes)
    while waiting:
        waiting.remove(group := _pick_ready(waiting, results))
        node = group[0]
        if node.parent is None:
            results[node] = infer_decoder(draft, node)
        elif isinstance(node.transform, Member):
            sources = {member: results[member.parent] for member in group}
            results.update(infer_joint(draft, sources).items())
        elif node.is_operation:
            results[node] = infer_operation(draft, node, results[node.parent], children[node])
        else:
            results[node] = infer_foreign(draft, node, results[node.parent])
    return [draft.bring_home(results[node]) for node in outputs]


def _group(nodes: Sequence[Node]) -> list[list[Node]]:
    """The members of a `Joint` are inferred together, for each view if all of them are in one."""
    members = [node for node in nodes if isinstance(node.transform, Member)]
    spanning = {member.transform.joint for member in members if not member.view}
    groups: dict[Any, list[Node]] = defaultdict(list)
    for node in nodes:
        owner = node.transform.joint if node in members else node
        groups[owner, () if owner in spanning else node.view].append(node)
    return list(groups.values())


def _pick_ready(waiting: list[list[Node]], known: Container[Node | None]) -> list[Node]:
    for group in waiting:
        if all(node.parent is None or node.parent in known for node in group):
            return group
    raise PipelineError(
        f"{waiting[0][0].site} waits for a step that waits for it. Use each Joint once in a list, "
        "and several in the same order in all lists."
    )
