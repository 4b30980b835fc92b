"""Takes a `Joint`'s transform apart, and sends each part only the fields that it may change."""

import contextlib
from collections import Counter
from collections.abc import Set
from dataclasses import replace
from typing import Any

from ffcv_bridge.adapters.base import copy_with, name_transform
from ffcv_bridge.adapters.compositions import list_changed
from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.calling.describing import describe
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.ir.descriptions import Declined
from ffcv_bridge.ir.roles import EVERYTHING, LISTS, POINTS, Role
from ffcv_bridge.ir.spec import InputSpec
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.entries import Entry, Options
from ffcv_bridge.plan.graph import Step
from ffcv_bridge.plan.infer.foreign import infer_foreign
from ffcv_bridge.plan.infer.joint.mixing import infer_mixer, is_mixer
from ffcv_bridge.plan.infer.joint.sizes import match_sizes
from ffcv_bridge.plan.infer.joint.together import JointField, infer_together
from ffcv_bridge.plan.parse.pipelines import take_apart, unwrap

Part = tuple[Any, Options, frozenset[Role]]  # With the roles that it is handed.

# After these, torchvision v2 called whole would pass over all fields, or all images, but the first.
_UNMARK_ALL, _UNMARK_IMAGES = {"ToPureTensor"}, {"PILToTensor", "ToTensor"}


def infer_joint(context: Context, sources: dict[Entry, Step]) -> dict[Entry, Step]:
    """Return the step that makes the result of each member, given those that make the inputs."""
    entries = sorted(sources, key=lambda member: member.transform.role != "image")
    members = [JointField(member, member.transform.role, sources[member]) for member in entries]
    _check_roles(members)
    match_sizes(context, members)
    members = _choose_split(context, members)
    return {member: each.step for member, each in zip(entries, members, strict=True)}


def _list_types(members: list[JointField]) -> list[Any]:
    specs = [member.step.spec.as_output() for member in members]
    return [(spec.kind, spec.dtype, spec.layout, len(spec.shape)) for spec in specs]


def _choose_split(context: Context, members: list[JointField]) -> list[JointField]:
    """Take a composition apart or call it whole, so that `compile` changes no result's type.

    Between the parts we convert images as each needs. A library that is called whole does not, but
    it may get another kind of image to begin with. With `compile=False` it is called whole wherever
    that comes to the same.
    """
    leader, roles = members[0].entry, {member.role for member in members}
    may_compile = context.compile and all(each.entry.options.compile for each in members)
    transform, options = unwrap(leader.transform.joint.transform, Options(compile=may_compile))
    options = replace(options, per_sample=True)
    parts, whole = _list_parts(transform, roles, options), [(transform, options, EVERYTHING)]
    if len(parts) == 1 or ("labels" in roles and not roles & POINTS):
        return _infer_parts(context, members, parts)
    names = [name_transform(part) for part, _, _ in parts]
    key = leader.salt, options.compile, *names
    if key in context.whole_joints:
        return _infer_parts(context, members, whole)
    split = None
    try:
        split = _infer_parts(context, members, parts)
    except PipelineError as error:
        failure = error
    has_twins = sum(member.role == "image" for member in members) > 1
    loses_marks = not (_UNMARK_ALL | (_UNMARK_IMAGES if has_twins else set())).isdisjoint(
        names[:-1]
    )
    if split and (options.compile or loses_marks):
        return split
    with contextlib.suppress(PipelineError):
        together = _infer_parts(context, members, whole)
        if split is None or _list_types(split) == _list_types(together):
            context.whole_joints.add(key)
            return together
    if split is None:
        raise failure
    return split


def _infer_parts(
    context: Context, members: list[JointField], parts: list[Part]
) -> list[JointField]:
    """Return the fields as they are after the parts."""
    members = [replace(member) for member in members]
    salt, roles = members[0].entry.salt, {member.role for member in members}
    images = sum(member.role == "image" for member in members) * (len(members) > 1)
    for number, (transform, options, handed) in enumerate(parts):
        for member in members:
            entry = replace(member.entry, transform=transform, options=options, joint_images=images)
            member.entry = replace(entry, follows_sibling=number > 0, origin=(salt, number))
        if is_mixer(transform, roles):
            infer_mixer(context, members)
            continue
        # Labels that belong to no boxes or keypoints are for a mixer.
        handed = handed if roles & POINTS else handed - LISTS
        first, *others = involved = [member for member in members if member.role in handed]
        if others:
            infer_together(context, involved)
        else:
            first.step = infer_foreign(context, first.entry, first.step)
    return members


def _check_roles(members: list[JointField]) -> None:
    first, counts = members[0], Counter(member.role for member in members)
    if first.role != "image":
        raise PipelineError(
            f"{first.entry.site} is the .{first.role} of a Joint whose .image is in no list. "
            "Put that member in the list of the image field."
        )
    for role in POINTS:
        if counts[role] > 1:
            raise PipelineError(
                f"{first.entry.site}: {counts[role]} fields hold this Joint's .{role}. "
                "Store them in one field, with labels that tell them apart."
            )


def _list_parts(transform: Any, roles: Set[Role], options: Options) -> list[Part]:
    if roles & POINTS:
        return _peel(transform, options)
    return [(part, own, list_changed(part)) for part, own, _ in take_apart(transform, options)]


def _peel(transform: Any, options: Options) -> list[Part]:
    """Take the members that can be compiled, and leave boxes alone, off both ends.

    The others stay one composition, as that is what keeps track of the boxes' format and areas.
    """
    members = list(find_adapter(transform).split_with_points(transform) or ())
    if not (members and hasattr(transform, "transforms")):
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
        describe(member, InputSpec(find_joint_adapter(member).mask_kind or "pil"))
    except Declined:
        return False
    return not list_changed(member) & LISTS
