"""Takes a `Joint`'s transform apart, and sends each part only the fields that it may change."""

import contextlib
from collections import Counter
from collections.abc import Set
from dataclasses import replace
from typing import Any

from ffcv_bridge.adapters.base import copy_with, name_transform
from ffcv_bridge.adapters.compositions import find_choice, list_changed, list_children
from ffcv_bridge.adapters.registry import find_adapter, find_joint_adapter
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.ir.descriptions import Declined, LookUpTable, is_table
from ffcv_bridge.ir.roles import EVERYTHING, IMAGE, LISTS, POINTS, Role
from ffcv_bridge.ir.spec import InputSpec
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.entries import Entry, Options
from ffcv_bridge.plan.graph import Step
from ffcv_bridge.plan.infer.foreign import infer_foreign
from ffcv_bridge.plan.infer.joint.mixing import infer_mixer, is_mixer
from ffcv_bridge.plan.infer.joint.sizes import match_sizes
from ffcv_bridge.plan.infer.joint.targets import warn_of_ignored_targets
from ffcv_bridge.plan.infer.joint.together import JointField, infer_together
from ffcv_bridge.plan.parse.pipelines import take_apart, unwrap

Part = tuple[Any, Options, frozenset[Role]]  # The last item is the roles that the part gets.

# After these, a torchvision v2 composition that is called whole transforms only the first field
# (_UNMARK_ALL) or only the first of the images (_UNMARK_IMAGES).
_UNMARK_ALL, _UNMARK_IMAGES = {"ToPureTensor"}, {"PILToTensor", "ToTensor"}


def infer_joint(context: Context, sources: dict[Entry, Step]) -> dict[Entry, Step]:
    """Map each member's entry to the step for its result. `sources` has the steps for inputs."""
    entries = sorted(sources, key=lambda entry: entry.transform.role != "image")
    fields = [JointField(entry, entry.transform.role, sources[entry]) for entry in entries]
    _check_roles(fields)
    match_sizes(context, fields)
    results = _choose_split(context, fields)
    warn_of_ignored_targets(context, fields)
    return {entry: field.step for entry, field in zip(entries, results, strict=True)}


def _list_types(fields: list[JointField]) -> list[Any]:
    specs = [field.step.spec.as_output() for field in fields]
    return [(spec.kind, spec.dtype, spec.layout, len(spec.shape)) for spec in specs]


def _choose_split(context: Context, fields: list[JointField]) -> list[JointField]:
    """Split a composition or call it whole, such that `compile` changes no result's type.

    When split, each part gets the input type that it needs. When whole, there is no conversion
    between children, but the first may get another input type. With `compile=False`, the
    composition is called whole wherever that gives the same types.
    """
    leader, roles = fields[0].entry, {field.role for field in fields}
    may_compile = context.compile and all(each.entry.options.compile for each in fields)
    transform, options = unwrap(leader.transform.joint.transform, Options(compile=may_compile))
    options = replace(options, per_sample=True)
    parts, whole = _list_parts(transform, roles, options), [(transform, options, EVERYTHING)]
    if len(parts) == 1 or ("labels" in roles and not roles & POINTS):
        return _infer_parts(context, fields, parts)
    names = [name_transform(part) for part, _, _ in parts]
    key = leader.salt, options.compile, *names
    if key in context.whole_joints:
        return _infer_parts(context, fields, whole)
    split = None
    try:
        split = _infer_parts(context, fields, parts)
    except PipelineError as error:
        failure = error
    has_several_images = sum(field.role == "image" for field in fields) > 1
    unmarking = _UNMARK_ALL | (_UNMARK_IMAGES if has_several_images else set())
    loses_marks = not unmarking.isdisjoint(names[:-1])
    if split and (options.compile or loses_marks):
        return split
    with contextlib.suppress(PipelineError):
        together = _infer_parts(context, fields, whole)
        if split is None or _list_types(split) == _list_types(together):
            context.whole_joints.add(key)
            return together
    if split is None:
        raise failure
    return split


def _infer_parts(context: Context, fields: list[JointField], parts: list[Part]) -> list[JointField]:
    """Infer each part in turn, and return updated copies of the fields."""
    fields = [replace(field) for field in fields]
    salt, roles = fields[0].entry.salt, {field.role for field in fields}
    images = sum(field.role == "image" for field in fields) * (len(fields) > 1)
    for number, (transform, options, handed) in enumerate(parts):
        for field in fields:
            entry = replace(field.entry, transform=transform, options=options, joint_images=images)
            field.entry = replace(entry, follows_sibling=number > 0, origin=(salt, number))
        if is_mixer(transform, roles):
            infer_mixer(context, fields)
            continue
        # Without boxes or keypoints, labels go only to transforms that mix samples.
        handed = handed if roles & POINTS else handed - LISTS
        first, *others = involved = [field for field in fields if field.role in handed]
        if others:
            infer_together(context, involved)
        else:
            first.step = infer_foreign(context, first.entry, first.step)
    return fields


def _check_roles(fields: list[JointField]) -> None:
    first, counts = fields[0], Counter(field.role for field in fields)
    if first.role != "image":
        raise PipelineError(
            f"{first.entry.site} is the .{first.role} of a Joint whose .image is in no list.",
            remedy="Put that member in the list of the image field.",
        )
    for field in fields[1:] if counts["target"] else ():
        if field.role != "target":
            raise PipelineError(
                f"{field.entry.site} is a further .{field.role} of a Joint that has a .target.",
                remedy="Use .target here too. The transform then gets each as an argument.",
            )
    for role in POINTS:
        if counts[role] > 1:
            raise PipelineError(
                f"{first.entry.site}: {counts[role]} fields hold this Joint's .{role}.",
                remedy="Store them in one field, with labels that tell them apart.",
            )


def _list_parts(transform: Any, roles: Set[Role], options: Options) -> list[Part]:
    if "target" in roles:  # Any child may change it, as it can hold images.
        return [(transform, options, EVERYTHING)]
    if roles & POINTS:
        return _peel(transform, options)
    return [(part, own, list_changed(part)) for part, own, _ in take_apart(transform, options)]


def _peel(transform: Any, options: Options) -> list[Part]:
    """Split off the leading and trailing children that are compilable and do not change boxes.

    The rest stay in one composition, which keeps track of the boxes' format and areas.
    """
    children = list(find_adapter(transform).split_with_points(transform) or ())
    if not (children and hasattr(transform, "transforms")):
        return [(transform, options, EVERYTHING)]
    children = _postpone_conversions(children)
    staying = [place for place, child in enumerate(children) if not _can_peel(child)] or [0]
    start, stop = staying[0], staying[-1] + 1
    parts: list[Part] = [(child, options, list_changed(child)) for child in children]
    parts[start:stop] = [
        (copy_with(transform, transforms=children[start:stop]), options, EVERYTHING)
    ]
    return parts


def _postpone_conversions(children: list[Any]) -> list[Any]:
    """Move the last conversions of the image behind steps that only tidy up boxes, to peel them.

    None of those steps draws, and all others keep their positions, so no result changes.
    """
    tidying: list[Any] = []
    conversions: list[Any] = []
    for child in reversed(children):
        if find_adapter(child).passes_over_images(child):
            tidying.insert(0, child)
        elif _is_conversion(child):
            conversions.insert(0, child)
        else:
            break
    return [*children[: len(children) - len(tidying) - len(conversions)], *tidying, *conversions]


def _is_conversion(child: Any) -> bool:
    if list_children(child) or list_changed(child) != IMAGE or not _can_peel(child):
        return False
    return is_table(find_adapter(child).read(child, InputSpec(find_joint_adapter(child).mask_kind)))


def _can_peel(child: Any) -> bool:
    given = InputSpec(find_joint_adapter(child).mask_kind)
    return _has_readers(child, given) and not list_changed(child) & LISTS


def _has_readers(transform: Any, given: InputSpec, is_nested: bool = False) -> bool:
    """Whether the settings allow compiling. The input's dtype is not known yet, so nothing is run.

    A nested look-up table does not count. Parts are salted by their position, so peeling more
    children would change the draws that saved states resume with.
    """
    adapter = find_adapter(transform)
    if find_choice(transform) or adapter.split(transform) is not None:
        return all(_has_readers(child, given, True) for child in list_children(transform))
    try:
        reading = adapter.read(transform, given)
    except Declined:
        return False
    return not (is_nested and reading and isinstance(reading[-1], LookUpTable))
