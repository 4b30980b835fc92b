"""Infers a `Joint`, both whole and part by part. A part gets only the fields that it may change."""

import contextlib
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.adapters.compositions import list_changed
from ffcv_bridge.compiler.ir.roles import EVERYTHING, LISTS, POINTS, Role
from ffcv_bridge.loading.plan.actions import CallEach
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry, Options
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.infer.foreign import infer_foreign
from ffcv_bridge.loading.plan.infer.joint.mixing import infer_mixer, is_mixer
from ffcv_bridge.loading.plan.infer.joint.sizes import match_sizes
from ffcv_bridge.loading.plan.infer.joint.together import JointField, infer_together
from ffcv_bridge.loading.plan.parse.pipelines import take_apart, unwrap
from ffcv_bridge.utils.errors import PipelineError

# After these, a torchvision v2 composition that is called whole transforms only the first field
# (_UNMARK_ALL) or only the first of the images (_UNMARK_IMAGES).
_UNMARK_ALL = {"ToPureTensor"}
_UNMARK_IMAGES = {"PILToTensor", "ToTensor"}


class _Part(NamedTuple):
    transform: object
    options: Options
    roles: frozenset[Role] = EVERYTHING  # Of the fields that it gets.


def infer_joint(context: Context, sources: dict[Entry, Step]) -> dict[Entry, Step]:
    """Map each member's entry to the step for its result. `sources` has the steps for inputs."""
    entries = sorted(sources, key=lambda entry: entry.transform.role != "image")
    fields = [JointField(entry, entry.transform.role, sources[entry]) for entry in entries]
    _check_roles(fields)
    match_sizes(context, fields)
    return dict(zip(entries, _infer_composition(context, fields), strict=True))


def _infer_composition(context: Context, fields: list[JointField]) -> list[Step]:
    """Return the step for each field's result.

    The parts of a composition each get the input type that they need, as in any other list. Where
    one call of the whole composition gives the same types, that call is returned. It then holds the
    parts' steps, which select may put in its place.
    """
    roles = {field.role for field in fields}
    joint = fields[0].entry.transform.joint
    may_compile = all(field.entry.options.compile for field in fields)
    transform, options = unwrap(joint.transform, Options(compile=may_compile))
    options = replace(options, unit="sample")
    whole = [_Part(transform, options)]
    if roles & POINTS or "target" in roles:  # Their library moves them, and so needs all steps.
        return _infer_parts(context, fields, whole)
    children = take_apart(transform, options)
    parts = [_Part(child, own, list_changed(child)) for child, own, _ in children]
    if len(parts) == 1 or "labels" in roles:
        return _infer_parts(context, fields, parts)
    try:
        split = _infer_parts(context, fields, parts)
    except PipelineError:
        with contextlib.suppress(PipelineError):
            return _infer_parts(context, fields, whole)
        raise
    if len(fields) > 1 and not _loses_marks(parts, fields):
        with contextlib.suppress(PipelineError):
            together = _infer_parts(context, fields, whole)
            if all(map(_are_interchangeable, together, split)):
                call = together[0].source
                call = replace(call, action=replace(call.get_action(CallEach), split=tuple(split)))
                return [step.with_inputs((call,)) for step in together]
    return split


def _loses_marks(parts: list[_Part], fields: list[JointField]) -> bool:
    has_several_images = sum(field.role == "image" for field in fields) > 1
    unmarking = _UNMARK_ALL | (_UNMARK_IMAGES if has_several_images else set())
    return any(name_transform(part.transform) in unmarking for part in parts[:-1])


def _are_interchangeable(one: Step, other: Step) -> bool:
    """Whether the steps that were inferred after one can follow the other."""
    formats = {(step.spec.output, step.spec.encoding) for step in (one, other)}
    return len(formats) == 1 and one.spec.is_like(other.spec)


def _infer_parts(context: Context, fields: list[JointField], parts: list[_Part]) -> list[Step]:
    """Infer each part in turn, and return each field's last step."""
    fields = [replace(field) for field in fields]
    salt = fields[0].entry.salt
    roles = {field.role for field in fields}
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
    return [field.step for field in fields]


def _check_roles(fields: list[JointField]) -> None:
    first = fields[0]
    counts = Counter(field.role for field in fields)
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
