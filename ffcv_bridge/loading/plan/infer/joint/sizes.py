"""Adds steps that check each mask and further image of a Joint against its first image's size."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ffcv_bridge.compiler.ir.roles import PIXELS, POINTS
from ffcv_bridge.compiler.ir.spec import Array, SampleSpec
from ffcv_bridge.loading.plan.actions import ReadImages
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.infer.foreign import observe_source
from ffcv_bridge.loading.plan.infer.joint.together import JointField
from ffcv_bridge.loading.runtime.tasks.joint import (
    MatchSizes,
    Measure,
    ReadSizes,
    measure,
    standardise_masks,
)
from ffcv_bridge.utils.errors import PipelineError


def match_sizes(context: Context, fields: list[JointField]) -> None:
    """Add the size checks. One draw applied to different sizes would misalign the fields."""
    leader, *others = pixels = [field for field in fields if field.role in PIXELS]
    for field in pixels:
        field.step = observe_source(context, field.step, is_for_tensors=False)
        if field.step.spec.layout is None:
            is_parsed = field.step.spec.output.collation == "objects"
            raise PipelineError(
                f"{field.entry.site} needs an image or a mask, but gets a {field.step.spec}.",
                remedy="Put a function before it that returns an image or an array."
                if is_parsed
                else "If the field holds files, start its list with Decode().",
            )
    if any(field.role in POINTS for field in fields):
        _keep_size(leader)
    if not others:
        return
    sizes = _measure(leader.step)
    for field in others:
        spec = field.step.spec
        probe = field.step.probe
        if holds_masks := field.role == "mask":
            probe = standardise_masks(probe)
            spec = _describe_mask(spec, probe[0], leader.step.spec.size)
        origin = f"in field {leader.entry.field!r}"
        task = MatchSizes(field.entry.site, origin, spec.layout, holds_masks)
        if (measure(probe, spec.layout) != sizes.probe).any(axis=1).all():
            context.prober.run(task, probe, sizes.probe)  # Raises the size error.
        make_probe = partial(copy.copy, probe)
        field.step = make_step(field.entry, [field.step, sizes], task, spec, make_probe)


def _keep_size(field: JointField) -> None:
    """Check each image against its stored size, as a function may resize only the large ones."""
    first = step = field.step
    has_steps = False
    while step.inputs and not step.entry.origin and step.source.spec.layout:
        has_steps |= bool(step.rows)
        step = step.source
    if has_steps:
        task = MatchSizes(
            field.entry.site, "before the steps in its list", first.spec.layout, False
        )
        make_probe = partial(copy.copy, first.probe)
        field.step = make_step(field.entry, [first, _measure(step)], task, first.spec, make_probe)


def _measure(image: Step) -> Step:
    spec = SampleSpec(Array(), None, (2,), np.dtype(np.int64))
    action = image.action
    make_probe = partial(measure, image.probe, image.spec.layout)
    if isinstance(action, ReadImages) and not action.reading:
        return make_step(image.entry, (), ReadSizes(action.stored), spec, make_probe)
    return make_step(image.entry, [image], Measure(image.spec.layout), spec, make_probe)


def _describe_mask(before: SampleSpec, mask: Any, size: tuple[int, ...]) -> SampleSpec:
    """Return a mask's sample spec. The image's `size` shows which axis holds the channels."""
    shape = tuple(mask.shape)
    layout = before.layout
    output = before.output
    if output.is_guessed and len(before.shape) == 3 and (shape[:2] == size) != (shape[1:] == size):
        layout = "hwc" if shape[:2] == size else "chw"
        output = output if output.layout == layout else replace(output, axes=layout)
    return replace(SampleSpec.observe(mask, None, output), layout=layout, is_batch=before.is_batch)
