"""Leaves a batch mixer's work on pixels to a kernel where possible."""

from dataclasses import replace

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.adapters.calling.calls import Call, Chain, copy_transform
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.calling.mixing import Mixing, RecordMixing, convert_labels
from ffcv_bridge.adapters.parity.mixers import check_mixer
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.samples import to_torch_dtype
from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.compiler.kernels.vm.elements import list_elements
from ffcv_bridge.loading.plan.actions import CallEach, Compiled, CompiledTogether
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.runtime.tasks.arrange import Duplicate
from ffcv_bridge.loading.runtime.tasks.mixing import MixInPlace
from ffcv_bridge.loading.runtime.tasks.python import CallOnBatch


def select_mixer(context: Context, step: Step) -> Step:
    try:
        task = _compile(context, step)
    except Declined as declined:
        return step.with_reason(f"{declined}; {step.rows[0].reason}")
    images, labels = step.inputs
    if _may_be_users(images):
        images = Step(images.entry, (images,), Duplicate(), images.spec)
    rows = tuple(replace(row, reason=None) for row in step.rows)
    return replace(step, inputs=(images, labels), action=task, rows=rows)


def _compile(context: Context, step: Step) -> MixInPlace:
    entry = step.entry
    spec = step.source.spec
    if not (context.compile and entry.options.compile):
        raise Declined("compile=False")
    is_image = spec.kind == "tensor" and len(spec.shape) == 3
    if not (is_image and spec.device == CPU and to_torch_dtype(spec.dtype) in list_elements()):
        raise Declined(f"its input is a {spec}")

    def make_task(call: object) -> CallOnBatch:
        return CallOnBatch(entry.site, Chain([Call(call, Conversion())]), entry.salt)

    try:
        RecordMixing(entry.transform)  # Declines the user's own code, which may not be copyable.
        # Batches are mixed ahead of time. With the original, a change of settings in the middle of
        # an epoch would take effect at a batch that depends on timing.
        mixer = copy_transform(entry.transform)
        task = MixInPlace(make_task(RecordMixing(mixer)), make_task(Mixing(mixer)))
    except UNEXPECTED_RELEASE as error:
        raise Declined(f"its settings are not as expected ({error})") from None
    if not task.record.chain.generators.is_library_code:
        raise Declined("it holds your own code")
    labels = convert_labels(step.inputs[1].probe)
    check_mixer(mixer, to_torch_dtype(spec.dtype), labels, context.differences)
    return task


def _may_be_users(step: Step) -> bool:
    """Whether the step's batch may come from the user's code, which may still hold it."""
    makes_own_batch = Compiled | CompiledTogether | CallEach | MixInPlace
    while step.inputs and not isinstance(step.action, makes_own_batch):
        if isinstance(step.action, CallOnBatch):
            return True
        step = step.source
    return False
