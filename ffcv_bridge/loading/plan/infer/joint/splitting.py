"""Splits a `Joint`'s transform into parts, and says which fields each part gets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ffcv_bridge.adapters.calling.describing import describe
from ffcv_bridge.adapters.compositions import list_changed
from ffcv_bridge.adapters.registry import find_joint_adapter
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.roles import EVERYTHING, PIXELS, POINTS, Role
from ffcv_bridge.compiler.ir.spec import InputSpec
from ffcv_bridge.loading.plan.entries import Options
from ffcv_bridge.loading.plan.infer.joint.together import JointField
from ffcv_bridge.loading.plan.parse.pipelines import take_apart


class Part(NamedTuple):
    transform: Any
    options: Options
    roles: frozenset[Role] = EVERYTHING  # Of the fields that it gets.


def list_parts(transform: object, fields: Sequence[JointField], options: Options) -> list[Part]:
    """Boxes, keypoints and whole targets are moved by the library, which then needs all steps."""
    if any(field.role in (*POINTS, "target") for field in fields):
        return [Part(transform, options)]
    return [
        Part(child, own, list_changed(child)) for child, own, _ in take_apart(transform, options)
    ]


def have_kernels(parts: Sequence[Part], fields: Sequence[JointField]) -> bool:
    """Whether kernels can do each part that acts on several fields."""
    for part in parts:
        _, *others = [field for field in fields if field.role in part.roles & PIXELS]
        for field in others:
            kind = find_joint_adapter(part.transform).mask_kind
            spec = field.step.spec
            given = InputSpec(kind, channels=spec.channels, is_mask=field.role == "mask")
            try:
                if not (spec.is_uint8_image and describe(part.transform, given)):
                    return False
            except d.Declined:
                return False
    return True
