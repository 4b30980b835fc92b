"""Inference for those of FFCV's own operations that work on each sample of an array."""

from dataclasses import replace
from typing import Any

import numpy as np
from ffcv import transforms

from ffcv_bridge.calling.calls import Call
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.codegen.builder import ProgramBuilder
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.expressions import HEIGHT, WIDTH, integer
from ffcv_bridge.ir.spec import CPU, OutputFormat, SampleSpec
from ffcv_bridge.plan.entries import Entry
from ffcv_bridge.plan.graph import EachSample, Ready, Step
from ffcv_bridge.plan.infer.conversions import Draft
from ffcv_bridge.plan.infer.custom import blaming
from ffcv_bridge.runtime.tasks import rowwise


def _find_array_format(spec: SampleSpec) -> OutputFormat:
    """How compiled operations take a batch."""
    output = spec.output
    layout = "hwc" if output.is_torch_image else output.layout
    return OutputFormat(layout=layout, is_guessed=output.is_guessed, is_flat=output.is_flat)


def _prepare_for_array(spec: SampleSpec, output: OutputFormat) -> SampleSpec:
    """FFCV's `ToTensor` and `ToTorchImage` outlast an array operation, unlike foreign ones."""
    return replace(spec, jit_mode=True, output=output if spec.output.is_foreign else spec.output)


def hand_array(draft: Draft, source: Step) -> tuple[Step, SampleSpec]:
    """Return the batch as an array, and its form for the operation that takes it."""
    output = _find_array_format(source.spec)
    step = draft.arrange(source, output)
    if step is source and not source.spec.jit_mode:  # Python code may have left any strides.
        step = draft.convert(source, source.spec)
    return step, _prepare_for_array(step.spec, output)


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
        return (d.LookUpTable(),), lambda image: table[image, np.arange(3)]
    return None


def _infer_kernel(draft: Draft, entry: Entry, source: Step) -> Step | None:
    given, output = source.spec, _find_array_format(source.spec)
    is_rgb = given.is_uint8_image and given.channels == 3 and given.pil_mode in (None, "RGB")
    if not (draft.context.compile and is_rgb and given.device == CPU and output.layout == "hwc"):
        return None
    before = _prepare_for_array(given.arrange(output), output)
    with blaming(entry, before.state):
        frozen = rowwise.freeze(entry.transform)
        after = replace(_declare_rowwise(frozen, before), is_batch=False)
        if (reading := _describe(frozen)) is None:
            return None
    action = EachSample(Call(reading[1], Conversion("numpy")), False, reading[0], None)
    prober = draft.context.prober

    def make_probe() -> Any:
        builder = ProgramBuilder.start_from(entry.site, given)
        builder.add(reading[0], entry.site, entry.salt, action.call)
        return prober.run(builder.finish(after), source.probe)

    return draft.add(entry, source, action, after, make_probe, str(before))


def _declare_rowwise(frozen: Any, before: SampleSpec) -> SampleSpec:
    after = before.take_state(rowwise.declare(frozen, before.state)[0])
    if isinstance(frozen, transforms.NormalizeImage):
        return replace(after, float16_as_int16=frozen.original_dtype == np.float16)
    return after


def _infer_rowwise(draft: Draft, entry: Entry, source: Step) -> Step:
    source, before = hand_array(draft, source)
    with blaming(entry, before.state):
        frozen = rowwise.freeze(entry.transform)
        after = _declare_rowwise(frozen, before)
        task = rowwise.RunRowwise(entry.site, entry.salt, frozen)
    return draft.add(entry, source, Ready(task, "spread"), after, given=str(before))


def infer_array_operation(draft: Draft, entry: Entry, source: Step) -> Step:
    return _infer_kernel(draft, entry, source) or _infer_rowwise(draft, entry, source)
