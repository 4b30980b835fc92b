"""Inference for FFCV's built-in operations that work on each sample of an array separately."""

from dataclasses import replace
from typing import Any

import numpy as np
from ffcv import transforms

from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.compiler.ir.spec import CPU, OutputFormat, SampleSpec
from ffcv_bridge.ffcv_compat import rowwise
from ffcv_bridge.ffcv_compat.running import to_state
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.plan.graph import Step, make_step
from ffcv_bridge.loading.plan.infer.conversions import (
    apply_task,
    arrange,
    convert,
    reporting_setup_errors,
    skip_conversion,
)

# These accept images of any size, so later steps must not assume that the batch is one array. Their
# probes are made with NumPy, as Numba takes a second to compile each operation.
_ANY_SIZE = transforms.RandomHorizontalFlip, transforms.RandomTranslate, transforms.NormalizeImage


def _find_array_format(spec: SampleSpec) -> OutputFormat:
    """Return the format in which FFCV's compiled operations take a batch."""
    output = spec.output
    layout = "hwc" if output.torch_image else output.layout
    return OutputFormat(layout=layout, is_guessed=output.is_guessed, is_flat=output.is_flat)


def _prepare_for_array(spec: SampleSpec, output: OutputFormat) -> SampleSpec:
    """A format set by FFCV's conversions outlasts an array operation. A foreign one does not."""
    return replace(spec, jit_mode=True, output=output if spec.output.is_foreign else spec.output)


def convert_to_array(context: Context, source: Step) -> tuple[Step, SampleSpec]:
    """Return a step that yields the batch as an array, and the sample spec for its consumer."""
    output = _find_array_format(source.spec)
    step = arrange(context, source, output)
    if step is source and not source.spec.jit_mode:  # Python code may have left any strides.
        step = convert(context, source, source.spec)
    return step, _prepare_for_array(step.spec, output)


def _is_rgb(spec: SampleSpec) -> bool:
    is_plain = spec.device == CPU and spec.pil_mode in (None, "RGB")
    return is_plain and spec.is_uint8_image and spec.channels == 3


def infer_array_operation(context: Context, entry: Entry, source: Step) -> Step:
    array, before = convert_to_array(context, source)
    with reporting_setup_errors(entry, before):
        frozen = rowwise.freeze(entry.transform)
        after = before.take_state(rowwise.declare(frozen, to_state(before))[0])
    if isinstance(frozen, transforms.NormalizeImage):
        holds_bits = frozen.original_dtype == np.float16
        after = replace(after, encoding="float16_bits" if holds_bits else "plain")
    task = rowwise.RunRowwise(entry.site, entry.salt, frozen)
    if not (isinstance(frozen, _ANY_SIZE) and _is_rgb(source.spec) and before.layout == "hwc"):
        return apply_task(context, entry, array, task, after, str(before))

    def make_probe() -> Any:
        images = map(Conversion("numpy", given.spec.layout), given.probe)
        if isinstance(frozen, transforms.NormalizeImage):
            return [frozen.lookup_table[image, np.arange(3)] for image in images]
        return list(images)

    given = skip_conversion(array)
    after = replace(after, is_batch=False, is_foreign=False)
    return make_step(entry, [array], task, after, make_probe, str(before))
