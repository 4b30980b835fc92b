"""Takes a `Joint`'s transform apart, and sends each part only the fields that it may change."""

from collections import Counter
from collections.abc import Set
from dataclasses import replace
from typing import Any

from ffcv_bridge.adapters.base import Declined, Given, copy_with
from ffcv_bridge.adapters.reading import list_changed, read_transform
from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.adapters.targets import EVERYTHING, LISTS, POINTS, Role
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.infer.foreign import infer_foreign
from ffcv_bridge.plan.infer.joint.mixing import infer_mixer, is_mixer
from ffcv_bridge.plan.infer.joint.sizes import match_sizes
from ffcv_bridge.plan.infer.joint.together import Strand, infer_together
from ffcv_bridge.plan.read.forest import take_apart, unwrap
from ffcv_bridge.plan.read.nodes import Node, Options
from ffcv_bridge.plan.steps import Step

Part = tuple[Any, Options, frozenset[Role]]  # With the roles that it is handed.


def infer_joint(draft: Draft, sources: dict[Node, Step]) -> dict[Node, Step]:
    """Return the step that makes the result of each member, given those that make the inputs."""
    members = sorted(sources, key=lambda member: member.transform.role != "image")
    strands = [Strand(member, member.transform.role, sources[member]) for member in members]
    _check_roles(strands)
    leader, roles = members[0], {strand.role for strand in strands}
    match_sizes(draft, strands)
    may_compile = draft.context.compile and all(member.options.compile for member in members)
    parts = _list_parts(leader.transform.joint.transform, roles, Options(compile=may_compile))
    for number, (transform, options, handed) in enumerate(parts):
        for strand in strands:
            node = replace(strand.node, transform=transform, options=options)
            strand.node = replace(node, follows_member=number > 0, origin=(leader.salt, number))
        if is_mixer(transform, roles):
            infer_mixer(draft, strands)
            continue
        # Labels that belong to no boxes or keypoints are for a mixer.
        handed = handed if roles & POINTS else handed - LISTS
        first, *others = involved = [strand for strand in strands if strand.role in handed]
        if others:
            infer_together(draft, involved)
        else:
            first.step = infer_foreign(draft, first.node, first.step)
    return {member: strand.step for member, strand in zip(members, strands, strict=True)}


def _check_roles(strands: list[Strand]) -> None:
    first, counts = strands[0], Counter(strand.role for strand in strands)
    if first.role != "image":
        raise PipelineError(
            f"{first.node.site} is the .{first.role} of a Joint whose .image is in no list. "
            "Put that member in the list of the image field."
        )
    for role in POINTS:
        if counts[role] > 1:
            raise PipelineError(
                f"{first.node.site}: {counts[role]} fields hold this Joint's .{role}. "
                "Store them in one field, with labels that tell them apart."
            )


def _list_parts(transform: Any, roles: Set[Role], options: Options) -> list[Part]:
    transform, options = unwrap(transform, options)
    options = replace(options, per_sample=True)
    if roles & POINTS:
        return _peel(transform, options)
    if not options.compile and "labels" not in roles:
        return [(transform, options, EVERYTHING)]
    return [(part, own, list_changed(part)) for part, own, _ in take_apart(transform, options)]


def _peel(transform: Any, options: Options) -> list[Part]:
    """Take the members that can be compiled, and leave boxes alone, off both ends.

    The others stay one composition, as that is what keeps track of the boxes' format and areas.
    """
    members = list(find_adapter(transform).split_with_points(transform) or ())
    if not (options.compile and members and hasattr(transform, "transforms")):
        return [(transform, options, EVERYTHING)]
    staying = [place for place, member in enumerate(members) if not _comes_off(member)] or [0]
    start, stop = staying[0], staying[-1] + 1
    parts: list[Part] = [(member, options, list_changed(member)) for member in members]
    parts[start:stop] = [
        (copy_with(transform, transforms=members[start:stop]), options, EVERYTHING)
    ]
    return parts


def _comes_off(member: Any) -> bool:
    try:
        read_transform(member, Given(find_joint_adapter(member).mask_kind or "pil", False))
    except Declined:
        return False
    return not list_changed(member) & LISTS
