"""Inference for operations. We implement FFCV's conversions ourselves, so they need no FFCV."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ffcv_bridge.compiler.ir.samples import name_dtype, to_torch_dtype
from ffcv_bridge.compiler.ir.spec import CPU, Encoding, MemoryFormat, OutputFormat, Tensor
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry, Implied, name_operation
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.infer.conversions import (
    apply_task,
    convert,
    reporting_setup_errors,
    to_output_format,
)
from ffcv_bridge.loading.runtime.streams import resolve_device
from ffcv_bridge.loading.runtime.tasks.arrange import SqueezeSamples
from ffcv_bridge.loading.runtime.tasks.lookup import LookUp
from ffcv_bridge.utils.errors import PipelineError

_FOR_LISTS = ("Convert", "ToDevice", "ToTensor")


def infer_operation(context: Context, entry: Entry, source: Step) -> Step:
    name = name_operation(entry.transform)
    if source.spec.output.is_ragged and name not in _FOR_LISTS:
        raise PipelineError(
            f"{entry.site} needs one array or tensor, but gets a list with one for each sample.",
            remedy="Only ToTensor, ToDevice, Convert and functions can follow this member of a "
            "Joint.",
        )
    if source.spec.kind is None:
        source = to_output_format(context, source)
        if source.spec.kind is None and isinstance(entry.transform, Implied):
            return source  # The loader's `device` leaves Python values, such as text, alone.
        if source.spec.kind is None:
            is_value = source.spec.output.collation == "objects"
            raise PipelineError(
                f"{entry.site} needs one array or tensor, which step {source.entry.position} "
                f"({source.entry.name}) does not return.",
                remedy="Put a function that returns one between them."
                if is_value
                else "Put it before that step.",
            )
    if name in _CONVERSIONS:
        with reporting_setup_errors(entry, source.spec):
            return _CONVERSIONS[name](context, entry, source)
    if name == "NormalizeImage" and source.spec.output.container.device != CPU:
        with reporting_setup_errors(entry, source.spec):
            return _normalize_on_device(context, entry, source)
    from ffcv_bridge.ffcv_compat.custom import infer_with_ffcv

    return infer_with_ffcv(context, entry, source)


def _to_tensor(
    context: Context, entry: Entry, source: Step, device: torch.device | None = None
) -> Step:
    source = to_output_format(context, source)
    output = source.spec.output.as_tensor(device)
    after = replace(source.spec.arrange(output), output=output)
    return convert(context, source, after, entry)


def _to_device(context: Context, entry: Entry, source: Step) -> Step:
    return _to_tensor(context, entry, source, device=resolve_device(entry.transform.device))


def _to_torch_image(context: Context, entry: Entry, source: Step) -> Step:
    source = to_output_format(context, source)
    before = source.spec
    if before.output.torch_image and before.layout == "chw":
        return _to_tensor(context, entry, source)
    if before.layout is None:
        raise ValueError("that is not an image")
    holds_bits = name_dtype(before.dtype) == "int16" and entry.transform.convert_int16
    encoding: Encoding = "float16_bits" if holds_bits else "plain"
    before = replace(before, layout="hwc", encoding=encoding)  # As FFCV assumes.
    memory: MemoryFormat = "channels_last" if entry.transform.channels_last else "contiguous"
    output = OutputFormat(Tensor(before.device), memory)
    after = replace(before.arrange(output), output=output).view_as_float16()
    return convert(context, source, after, entry, before)


def _convert(context: Context, entry: Entry, source: Step) -> Step:
    source = to_output_format(context, source)
    dtype = entry.transform.target_dtype
    if isinstance(dtype, type) and hasattr(dtype, "is_sparse"):  # As in `torch.FloatTensor`.
        dtype = dtype.dtype  # type: ignore[attr-defined]
    output = source.spec.output
    if dtype == torch.bfloat16:  # NumPy has no bfloat16.
        output = output.as_tensor()
    after = source.spec.arrange(output).take_type(output.container, dtype)
    after = replace(after, output=output, encoding="plain")
    return convert(context, source, after, entry, casts=True)


def _squeeze(context: Context, entry: Entry, source: Step) -> Step:
    source = to_output_format(context, source)
    task = SqueezeSamples(entry.transform.dims)
    before = source.spec
    shape = task.squeeze(torch.empty(2, *before.shape, device="meta")).shape[1:]
    after = before.take_shape(tuple(shape)).update_output(before)
    return apply_task(context, entry, source, task, after, str(before))


def _normalize_on_device(context: Context, entry: Entry, source: Step) -> Step:
    source = to_output_format(context, source)
    operation = entry.transform
    before = source.spec
    dtype = to_torch_dtype(operation.original_dtype)
    if not (before.is_uint8_image and before.channels == 3):
        raise TypeError("it takes uint8 RGB images")
    table = torch.as_tensor(operation.lookup_table).view(dtype).to(before.device)
    task = LookUp(table, 1 if before.layout == "chw" else 3, entry.site)
    return apply_task(context, entry, source, task, replace(before, dtype=dtype), str(before))


# We implement these ourselves, as each of FFCV's versions fails at some position in a pipeline.
_CONVERSIONS: dict[str, Callable[[Context, Entry, Step], Step]] = {
    "Convert": _convert,
    "Squeeze": _squeeze,
    "ToDevice": _to_device,
    "ToTensor": _to_tensor,
    "ToTorchImage": _to_torch_image,
}
