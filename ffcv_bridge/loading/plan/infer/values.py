"""Describes Python values: those that `Decode` parses, and a `Joint`'s targets."""

from dataclasses import replace
from typing import Any

from ffcv_bridge.compiler.ir.samples import Layout, find_kind, guess_layout
from ffcv_bridge.compiler.ir.spec import Array, OutputFormat, SampleSpec, Tensor


def guess_stored_layout(shape: tuple[int, ...]) -> Layout | None:
    is_bands = len(shape) == 3 and 2 * shape[0] <= min(shape[1:])
    return guess_layout(shape, "chw" if is_bands else "hwc")


def observe_value(value: Any) -> SampleSpec:
    """Return a sample spec whose output format leaves the value's type and axes as they are."""
    kind = find_kind(value)
    likely = guess_stored_layout(value.shape) if kind == "numpy" else "chw"
    spec = SampleSpec.observe(value, likely, OutputFormat())
    axes = spec.axes
    if kind == "pil" and spec.channels == 1:
        axes = "hw"
    elif kind == "tensor" and axes == "chw":
        axes = "contiguous"
    container = Tensor(spec.device) if kind == "tensor" else Array()
    output = OutputFormat(
        container, axes, is_foreign=kind == "tensor", is_guessed=kind != "pil", collation="objects"
    )
    return replace(spec, output=output, maker="transform")
