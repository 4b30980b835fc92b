"""The second pass: works out the form of every value, and the conversions between steps."""

from collections import defaultdict
from collections.abc import Sequence

from ffcv_bridge.plan.decoding import infer_decoder
from ffcv_bridge.plan.draft import Draft
from ffcv_bridge.plan.foreign import infer_foreign
from ffcv_bridge.plan.operations import infer_operation
from ffcv_bridge.plan.read import Node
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
    results = {} if given is None else {given.node: given}
    for node in nodes:
        if node.parent is None:
            results[node] = infer_decoder(draft, node)
        elif node.is_operation:
            results[node] = infer_operation(draft, node, results[node.parent], children[node])
        else:
            results[node] = infer_foreign(draft, node, results[node.parent])
    return [draft.bring_home(results[node]) for node in outputs]
