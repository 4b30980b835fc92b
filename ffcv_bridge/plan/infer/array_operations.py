"""Inference for those of FFCV's own operations that work on each sample of an array."""

from dataclasses import replace
from typing import Any

import numpy as np
from ffcv import transforms

from ffcv_bridge.adapters import descriptions as d
from ffcv_bridge.adapters.calls import Call
from ffcv_bridge.adapters.formulas import HEIGHT, WIDTH, integer
from ffcv_bridge.adapters.samples import Conversion
from ffcv_bridge.plan.forms import CPU, Form, Home
from ffcv_bridge.plan.infer.custom import blaming
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.lower.programs.builder import ProgramBuilder
from ffcv_bridge.plan.read.nodes import Node
from ffcv_bridge.plan.steps import EachSample, Ready, Step
from ffcv_bridge.tasks import rowwise


def _find_array_home(form: Form) -> Home:
    """How compiled operations take a batch."""
    home = form.home
    layout = "hwc" if home.is_torch_image else home.layout
    return Home(layout=layout, is_guessed=home.is_guessed, is_flat=home.is_flat)


def _prepare_for_array(form: Form, home: Home) -> Form:
    """FFCV's `ToTensor` and `ToTorchImage` outlast an array operation, unlike foreign ones."""
    return replace(form, jit_mode=True, home=home if form.home.is_foreign else form.home)


def hand_array(draft: Draft, source: Step) -> tuple[Step, Form]:
    """Return the batch as an array, and its form for the operation that takes it."""
    home = _find_array_home(source.form)
    step = draft.arrange(source, home)
    if step is source and not source.form.jit_mode:  # Python code may have left any strides.
        step = draft.convert(source, source.form)
    return step, _prepare_for_array(step.form, home)


def _describe(operation: Any) -> tuple[d.Reading, Any] | None:
    """Read those of FFCV's operations that our kernels do more quickly, to the same pixels."""
    if isinstance(operation, transforms.RandomHorizontalFlip):
        return d.sometimes(float(operation.flip_prob), d.Flip(False)), None
    if isinstance(operation, transforms.RandomTranslate) and operation.padding in range(1 << 16):
        fill = np.broadcast_to(operation.fill, 3).astype(np.uint8).tolist()
        top, left = (integer(-int(operation.padding), int(operation.padding)) for _ in "yx")
        return (d.Crop(d.Box(HEIGHT, WIDTH, top, left), d.Border(fill=tuple(fill))),), None
    if isinstance(operation, transforms.NormalizeImage):
        table = operation.lookup_table
        return (d.Pointwise(),), lambda image: table[image, np.arange(3)]
    return None


def _infer_kernel(draft: Draft, node: Node, source: Step) -> Step | None:
    given, home = source.form, _find_array_home(source.form)
    is_rgb = given.is_uint8_image and given.channels == 3 and given.pil_mode in (None, "RGB")
    if not (draft.context.compile and is_rgb and given.device == CPU and home.layout == "hwc"):
        return None
    before = _prepare_for_array(given.arrange(home), home)
    with blaming(node, before.state):
        frozen = rowwise.freeze(node.transform)
        after = replace(_declare_rowwise(frozen, before), is_batch=False)
        if (reading := _describe(frozen)) is None:
            return None
    action = EachSample(Call(reading[1], Conversion("numpy")), False, reading[0], None)
    trials = draft.context.trials

    def make_trial() -> Any:
        builder = ProgramBuilder.start_from(node.site, given)
        builder.add(reading[0], node.site, node.salt, action.call)
        return trials.run(builder.finish(after), source.trial)

    return draft.add(node, source, action, after, make_trial, str(before))


def _declare_rowwise(frozen: Any, before: Form) -> Form:
    after = before.take_state(rowwise.declare(frozen, before.state)[0])
    if isinstance(frozen, transforms.NormalizeImage):
        return replace(after, hides_halves=frozen.original_dtype == np.float16)
    return after


def _infer_rowwise(draft: Draft, node: Node, source: Step) -> Step:
    source, before = hand_array(draft, source)
    with blaming(node, before.state):
        frozen = rowwise.freeze(node.transform)
        after = _declare_rowwise(frozen, before)
        task = rowwise.RunRowwise(node.site, node.salt, frozen)
    return draft.add(node, source, Ready(task, "spread"), after, given=str(before))


def infer_array_operation(draft: Draft, node: Node, source: Step) -> Step:
    return _infer_kernel(draft, node, source) or _infer_rowwise(draft, node, source)
