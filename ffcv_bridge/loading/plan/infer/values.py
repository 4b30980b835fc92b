"""Describes Python values: those that `Decode` parses, and a `Joint`'s targets."""

from dataclasses import replace
from typing import Any

from ffcv_bridge.compiler.ir.samples import Layout, find_kind, guess_layout
from ffcv_bridge.compiler.ir.spec import OutputFormat, SampleSpec


def guess_stored_layout(shape: tuple[int, ...]) -> Layout | None:
    is_bands = len(shape) == 3 and 2 * shape[0] <= min(shape[1:])
    return guess_layout(shape, "chw" if is_bands else "hwc")


def observe_value(value: Any) -> SampleSpec:
    """Return a sample spec whose output format leaves the value's type and axes as they are."""
    kind = find_kind(value)
    likely = guess_stored_layout(value.shape) if kind == "numpy" else "chw"
    spec = SampleSpec.observe(value, likely, OutputFormat())
    output = OutputFormat(
        "tensor" if kind == "tensor" else "numpy",
        spec.layout,
        spec.device,
        is_foreign=kind == "tensor",
        torch_image="contiguous" if (kind, spec.layout) == ("tensor", "chw") else None,
        is_guessed=kind != "pil",
        is_flat=spec.channels == 1 if kind == "pil" else len(spec.shape) == 2,
        collation="objects",
    )
    return replace(spec, output=output, is_foreign=True)
