"""Inference for FFCV's operations and the user's own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from ffcv import transforms

from ffcv_bridge.adapters.samples import name_dtype, to_numpy_dtype, to_torch_dtype
from ffcv_bridge.adapters.torch import Cast
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.plan.forms import CPU, Form, Home
from ffcv_bridge.plan.infer.array_operations import hand_array, infer_array_operation
from ffcv_bridge.plan.infer.custom import blaming, declare_custom, prepare_custom
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.infer.foreign import infer_foreign
from ffcv_bridge.plan.infer.trials import make_alike
from ffcv_bridge.plan.read.nodes import Node
from ffcv_bridge.plan.steps import Ready, Step
from ffcv_bridge.tasks import rowwise
from ffcv_bridge.tasks.arrange import SqueezeSamples
from ffcv_bridge.tasks.lookup import LookUp

_FOR_LISTS = (transforms.Convert, transforms.ToDevice, transforms.ToTensor)


def infer_operation(draft: Draft, node: Node, source: Step, children: Sequence[Node]) -> Step:
    operation = node.transform
    if source.form.home.is_ragged and type(operation) not in _FOR_LISTS:
        raise PipelineError(
            f"{node.site} needs one array or tensor, but gets a list with one for each sample. "
            "Only ToTensor, ToDevice, Convert and functions can follow this member of a Joint."
        )
    if _joins_a_table(draft, node, source.form, children):
        cast = replace(node, transform=Cast(to_torch_dtype(operation.target_dtype)))
        step = infer_foreign(draft, cast, source)
        step.node, step.form = node, replace(step.form, is_foreign=False)
        return step
    if source.form.kind is None:
        source = draft.bring_home(source)
        if source.form.kind is None:
            raise PipelineError(
                f"{node.site} needs one array or tensor, which step {source.node.position} "
                f"({source.node.name}) does not return. Put it before that step."
            )
    if type(operation) in _CONVERSIONS:
        with blaming(node, source.form.state):
            return _CONVERSIONS[type(operation)](draft, node, source)
    if type(operation) is transforms.NormalizeImage and source.form.home.device != CPU:
        with blaming(node, source.form.state):
            return _normalize_on_device(draft, node, source)
    if type(operation) in rowwise.ROWWISE:
        return infer_array_operation(draft, node, source)
    return _infer_custom(draft, node, source)


def _joins_a_table(draft: Draft, node: Node, form: Form, children: Sequence[Node]) -> bool:
    """`Convert` and then `Normalize`, the usual end of an FFCV pipeline, make a single look-up."""
    return (
        type(node.transform) is transforms.Convert
        and draft.context.compile
        and form.is_uint8_image
        and form.home.is_torch_image
        and (form.kind, form.device, form.home.device) == ("tensor", CPU, CPU)
        and [child.name for child in children] == ["Normalize"]
    )


def _to_tensor(draft: Draft, node: Node, source: Step, **changes: Any) -> Step:
    source = draft.bring_home(source)
    home = replace(source.form.home, kind="tensor", **changes)
    return draft.convert(
        source, replace(source.form.arrange(home), home=home, jit_mode=False), node
    )


def _to_device(draft: Draft, node: Node, source: Step) -> Step:
    device = torch.empty(0, device=node.transform.device).device  # With its index, if it is there.
    return _to_tensor(draft, node, source, device=device)


def _to_torch_image(draft: Draft, node: Node, source: Step) -> Step:
    source = draft.bring_home(source)
    before = source.form
    if before.home.is_torch_image and before.layout == "chw":
        return _to_tensor(draft, node, source)
    if before.layout is None:
        raise ValueError("that is not an image")
    hides_halves = name_dtype(before.dtype) == "int16" and node.transform.convert_int16
    before = replace(before, layout="hwc", hides_halves=hides_halves)  # As FFCV takes it.
    home = Home("tensor", "chw", before.device, node.transform.channels_last, is_torch_image=True)
    after = replace(before.arrange(home), home=home, jit_mode=False).reveal_halves()
    return draft.convert(source, after, node, before)


def _convert(draft: Draft, node: Node, source: Step) -> Step:
    source, dtype = draft.bring_home(source), node.transform.target_dtype
    if isinstance(dtype, type) and hasattr(dtype, "is_sparse"):  # As in `torch.FloatTensor`.
        dtype = dtype.dtype  # type: ignore[attr-defined]
    home = source.form.home
    if dtype == torch.bfloat16:  # NumPy has none.
        home = replace(home, kind="tensor")
    dtype = (to_torch_dtype if home.kind == "tensor" else to_numpy_dtype)(dtype)
    after = replace(source.form.arrange(home), home=home, dtype=dtype, hides_halves=False)
    return draft.convert(source, after, node, casts=True)


def _squeeze(draft: Draft, node: Node, source: Step) -> Step:
    source = draft.bring_home(source)
    task, before = SqueezeSamples(node.transform.dims), source.form
    shape = task.squeeze(torch.empty(2, *before.shape, device="meta")).shape[1:]
    after = before.take_shape(tuple(shape)).move_home(before)
    return draft.add(node, source, Ready(task), after, given=str(before))


def _normalize_on_device(draft: Draft, node: Node, source: Step) -> Step:
    source, operation = draft.bring_home(source), node.transform
    before, dtype = source.form, to_torch_dtype(operation.original_dtype)
    if not (before.is_uint8_image and before.channels == 3):
        raise TypeError("it takes uint8 RGB images")
    table = torch.as_tensor(operation.lookup_table).view(dtype).to(before.device)
    task = LookUp(table, 1 if before.layout == "chw" else 3, node.site)
    return draft.add(node, source, Ready(task), replace(before, dtype=dtype), given=str(before))


# We do the work of these ourselves. FFCV's versions each fail in some place of a pipeline.
_CONVERSIONS: dict[type, Callable[[Draft, Node, Step], Step]] = {
    transforms.Convert: _convert,
    transforms.Squeeze: _squeeze,
    transforms.ToDevice: _to_device,
    transforms.ToTensor: _to_tensor,
    transforms.ToTorchImage: _to_torch_image,
}


def _infer_custom(draft: Draft, node: Node, source: Step) -> Step:
    """Find out from what it declares whether the operation is compiled, and so takes an array."""
    context = draft.context
    if type(node.transform) is transforms.MixupToOneHot:
        source = draft.arrange(source, replace(source.form.home, kind="tensor"))
        source.form = replace(source.form, home=replace(source.form.home, kind="tensor"))
    at_home = source.form.settle_at_home()
    insists = type(node.transform) in (transforms.ImageMixup, transforms.LabelMixup)
    try:
        state, query = declare_custom(context, node, at_home.state)
    except PipelineError:
        if at_home.kind != "tensor":
            raise
        insists = True  # FFCV's `State` refuses JIT mode for tensors.
    else:
        insists = insists or state.jit_mode

    # One that keeps whatever mode it is given would have been compiled, but for a foreign step.
    if insists or (at_home.kind == "numpy" and at_home.jit_mode is None):
        source, before = hand_array(draft, source)
        if before.state != at_home.state:
            state, query = declare_custom(context, node, before.state)
    else:
        source = draft.bring_home(source)
        before = source.form
    task = prepare_custom(context, node, before.state, query, state.jit_mode, not insists)
    if not before.is_declared:
        task = replace(task, promised=before)

    def make_trial() -> Any:
        return context.trials.run(task, make_alike(source.trial), in_full=True)

    after = replace(before.take_state(state), is_declared=True)
    return draft.add(node, source, Ready(task), after, make_trial, str(before))
