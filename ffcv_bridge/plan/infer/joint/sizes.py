"""Has each mask, and each further image, checked against the size of the first image."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ffcv_bridge.adapters.targets import PIXELS
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.plan.forms import Form, Home
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.infer.foreign import look_at
from ffcv_bridge.plan.infer.joint.together import Strand
from ffcv_bridge.plan.steps import ReadImages, Ready, Step
from ffcv_bridge.tasks.joint import MatchSizes, Measure, ReadSizes, measure, standardise_masks


def match_sizes(draft: Draft, strands: list[Strand]) -> None:
    """Libraries and kernels alike would apply one draw to any sizes, and so misalign them."""
    leader, *others = pixels = [strand for strand in strands if strand.role in PIXELS]
    for strand in pixels:
        strand.step = look_at(draft, strand.step, is_for_tensors=False)
        if strand.step.form.layout is None:
            raise PipelineError(
                f"{strand.node.site} needs an image or a mask, but gets a {strand.step.form}. "
                "If the field holds files, start its list with Decode()."
            )
    if not others:
        return
    sizes = _add_sizes(draft, leader.step)
    for strand in others:
        form, trial = strand.step.form, strand.step.trial
        if holds_masks := strand.role == "mask":
            trial = standardise_masks(trial)
            form = _describe_mask(form, trial[0], leader.step.form.size)
        task = MatchSizes(strand.node.site, leader.node.field, form.layout, holds_masks)
        if (measure(trial, form.layout) != sizes.trial).any(axis=1).all():
            draft.context.trials.run(task, trial, sizes.trial)  # For its error.
        strand.step = draft.add(strand.node, strand.step, Ready(task), form, partial(_same, trial))
        strand.step.others = (sizes,)


def _same(value: Any) -> Any:
    return value


def _add_sizes(draft: Draft, image: Step) -> Step:
    form, action = Form("numpy", None, (2,), np.dtype(np.int64), Home()), image.action
    make_trial = partial(measure, image.trial, image.form.layout)
    if isinstance(action, ReadImages) and not action.descriptions:
        return draft.add(image.node, None, Ready(ReadSizes(action.stored)), form, make_trial)
    return draft.add(image.node, image, Ready(Measure(image.form.layout)), form, make_trial)


def _describe_mask(before: Form, mask: Any, size: tuple[int, ...]) -> Form:
    """The image's size tells which end of a stored array has the channels."""
    shape, layout, home = tuple(mask.shape), before.layout, before.home
    if home.is_guessed and len(before.shape) == 3 and (shape[:2] == size) != (shape[1:] == size):
        layout = "hwc" if shape[:2] == size else "chw"
        home = replace(home, layout=layout)
    return replace(Form.observe(mask, None, home), layout=layout, is_batch=before.is_batch)
