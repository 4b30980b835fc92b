"""Infers each node once its parents are known."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from ffcv_bridge.errors import PipelineError
from ffcv_bridge.joint import Member
from ffcv_bridge.plan.entries import Entry
from ffcv_bridge.plan.graph import Step
from ffcv_bridge.plan.infer.conversions import Draft
from ffcv_bridge.plan.infer.decoding import infer_decoder
from ffcv_bridge.plan.infer.foreign import infer_foreign
from ffcv_bridge.plan.infer.joint.parts import infer_joint
from ffcv_bridge.plan.infer.operations import infer_operation


def infer(
    draft: Draft, entries: Sequence[Entry], outputs: Sequence[Entry], given: Step | None = None
) -> list[Step]:
    """Add the steps of `entries` to `draft`, and return those that make the `outputs`.

    `given` stands for a parent that is not among the nodes.
    """
    children = defaultdict(list)
    for entry in entries:
        children[entry.parent].append(entry)
    results: dict[Entry | None, Step] = {} if given is None else {given.entry: given}
    waiting = _group(entries)
    while waiting:
        waiting.remove(group := _pick_ready(waiting, results))
        entry = group[0]
        if entry.parent is None:
            results[entry] = infer_decoder(draft, entry)
        elif isinstance(entry.transform, Member):
            sources = {member: results[member.parent] for member in group}
            results.update(infer_joint(draft, sources).items())
        elif entry.is_operation:
            results[entry] = infer_operation(draft, entry, results[entry.parent], children[entry])
        else:
            results[entry] = infer_foreign(draft, entry, results[entry.parent])
    return [draft.to_output_format(results[entry]) for entry in outputs]


def _group(entries: Sequence[Entry]) -> list[list[Entry]]:
    """The members of a `Joint` are inferred together, for each view if all of them are in one."""
    members = [entry for entry in entries if isinstance(entry.transform, Member)]
    spanning = {member.transform.joint for member in members if not member.view}
    groups: dict[Any, list[Entry]] = defaultdict(list)
    for entry in entries:
        owner = entry.transform.joint if entry in members else entry
        groups[owner, () if owner in spanning else entry.view].append(entry)
    return list(groups.values())


def _pick_ready(waiting: list[list[Entry]], known: Container[Entry | None]) -> list[Entry]:
    for group in waiting:
        if all(entry.parent is None or entry.parent in known for entry in group):
            return group
    raise PipelineError(
        f"{waiting[0][0].site} waits for a step that waits for it. Use each Joint once in a list, "
        "and several in the same order in all lists."
    )
