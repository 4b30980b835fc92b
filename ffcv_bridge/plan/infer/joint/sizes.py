"""Has each mask, and each further image, checked against the size of the first image."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ffcv_bridge.errors import PipelineError
from ffcv_bridge.ir.roles import PIXELS
from ffcv_bridge.ir.spec import OutputFormat, SampleSpec
from ffcv_bridge.plan.actions import ReadImages
from ffcv_bridge.plan.context import Context
from ffcv_bridge.plan.graph import Step, make_step
from ffcv_bridge.plan.infer.foreign import observe_source
from ffcv_bridge.plan.infer.joint.together import JointField
from ffcv_bridge.runtime.tasks.joint import (
    MatchSizes,
    Measure,
    ReadSizes,
    measure,
    standardise_masks,
)


def match_sizes(context: Context, members: list[JointField]) -> None:
    """Libraries and kernels alike would apply one draw to any sizes, and so misalign them."""
    leader, *others = pixels = [member for member in members if member.role in PIXELS]
    for member in pixels:
        member.step = observe_source(context, member.step, is_for_tensors=False)
        if member.step.spec.layout is None:
            raise PipelineError(
                f"{member.entry.site} needs an image or a mask, but gets a {member.step.spec}. "
                "If the field holds files, start its list with Decode()."
            )
    if not others:
        return
    sizes = _measure(leader.step)
    for member in others:
        spec, probe = member.step.spec, member.step.probe
        if holds_masks := member.role == "mask":
            probe = standardise_masks(probe)
            spec = _describe_mask(spec, probe[0], leader.step.spec.size)
        task = MatchSizes(member.entry.site, leader.entry.field, spec.layout, holds_masks)
        if (measure(probe, spec.layout) != sizes.probe).any(axis=1).all():
            context.prober.run(task, probe, sizes.probe)  # For its error.
        member.step = make_step(
            member.entry, [member.step, sizes], task, spec, partial(copy.copy, probe)
        )


def _measure(image: Step) -> Step:
    spec, action = SampleSpec("numpy", None, (2,), np.dtype(np.int64), OutputFormat()), image.action
    make_probe = partial(measure, image.probe, image.spec.layout)
    if isinstance(action, ReadImages) and not action.reading:
        return make_step(image.entry, (), ReadSizes(action.stored), spec, make_probe)
    return make_step(image.entry, [image], Measure(image.spec.layout), spec, make_probe)


def _describe_mask(before: SampleSpec, mask: Any, size: tuple[int, ...]) -> SampleSpec:
    """The image's size tells which end of a stored array has the channels."""
    shape, layout, output = tuple(mask.shape), before.layout, before.output
    if output.is_guessed and len(before.shape) == 3 and (shape[:2] == size) != (shape[1:] == size):
        layout = "hwc" if shape[:2] == size else "chw"
        output = replace(output, layout=layout)
    return replace(SampleSpec.observe(mask, None, output), layout=layout, is_batch=before.is_batch)
