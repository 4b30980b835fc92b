"""Infers a `Joint` part by part, and sends each part only the fields that it may change."""

import contextlib
from collections import Counter
from dataclasses import replace

from ffcv_bridge.adapters.base import name_transform
from ffcv_bridge.compiler.ir.roles import LISTS, POINTS
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry, Options
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.infer.foreign import infer_foreign
from ffcv_bridge.loading.plan.infer.joint.mixing import infer_mixer, is_mixer
from ffcv_bridge.loading.plan.infer.joint.sizes import match_sizes
from ffcv_bridge.loading.plan.infer.joint.splitting import Part, have_kernels, list_parts
from ffcv_bridge.loading.plan.infer.joint.together import JointField, infer_together
from ffcv_bridge.loading.plan.parse.pipelines import unwrap
from ffcv_bridge.utils.errors import PipelineError

# After these, a torchvision v2 composition that is called whole transforms only the first field
# (_UNMARK_ALL) or only the first of the images (_UNMARK_IMAGES).
_UNMARK_ALL = {"ToPureTensor"}
_UNMARK_IMAGES = {"PILToTensor", "ToTensor"}


def infer_joint(context: Context, sources: dict[Entry, Step]) -> dict[Entry, Step]:
    """Map each member's entry to the step for its result. `sources` has the steps for inputs."""
    entries = sorted(sources, key=lambda entry: entry.transform.role != "image")
    fields = [JointField(entry, entry.transform.role, sources[entry]) for entry in entries]
    _check_roles(fields)
    match_sizes(context, fields)
    results = _choose_split(context, fields)
    return {entry: field.step for entry, field in zip(entries, results, strict=True)}


def _list_types(fields: list[JointField]) -> list[tuple[object, ...]]:
    specs = [field.step.spec.as_output() for field in fields]
    return [(spec.kind, spec.dtype, spec.layout, len(spec.shape)) for spec in specs]


def _choose_split(context: Context, fields: list[JointField]) -> list[JointField]:
    """Split a composition or call it whole, such that `compile` changes no result's type.

    When split, each part gets the input type that it needs. When whole, there is no conversion
    between children, but the first may get another input type. Unless kernels can do
    the parts, the composition is called whole wherever that gives the same types.
    """
    leader = fields[0].entry
    roles = {field.role for field in fields}
    may_compile = context.compile and all(field.entry.options.compile for field in fields)
    transform, options = unwrap(leader.transform.joint.transform, Options(compile=may_compile))
    options = replace(options, unit="sample")
    parts = list_parts(transform, fields, options)
    whole = [Part(transform, options)]
    if len(parts) == 1 or ("labels" in roles and not roles & POINTS):
        return _infer_parts(context, fields, parts)
    names = [name_transform(part.transform) for part in parts]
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
    if split and (loses_marks or (options.compile and have_kernels(parts, fields))):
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
    return fields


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
