"""Checks a step's results against the format that the next program takes, and packs them."""

import numpy as np

from ffcv_bridge.compiler.ir.samples import find_kind, name_dtype, to_array
from ffcv_bridge.compiler.ir.spec import SampleSpec
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.utils.errors import KEEPING_CLASS_IDS, SampleError


def lay_out(
    value: object, site: str, spec: SampleSpec, pixels: PixelFormat, rows: int | None = None
) -> np.ndarray:
    """Return a sample, or a batch of `rows`, densely packed, and with channels as its last axis.

    Raises `SampleError` if it is not of `spec`, as the first results of the step at `site` were.
    """
    dtype = name_dtype(spec.dtype)
    batch_axes = int(rows is not None)
    found = getattr(value, "mode", None) if find_kind(value) == "pil" else None
    if find_kind(value) is not None and found in (None, "L", "RGB", spec.pil_mode):
        array = to_array(value)
        found = f"{name_dtype(array.dtype)} of shape {array.shape[batch_axes:]}"
        if array.ndim == batch_axes + 2:
            array = array[..., None]
        elif array.ndim == batch_axes + 3 and spec.layout == "chw":
            array = np.moveaxis(array, -3, -1)
        is_image = array.dtype == dtype and array.size and array.ndim == batch_axes + 3
        if is_image and rows in (None, len(array)) and array.shape[-1] == spec.channels:
            if pixels.is_planar:
                return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, -1, -3)), -3, -1)
            return np.ascontiguousarray(array)
    raise SampleError(
        f"{site}: its result for ",
        f" is {found or type(value).__name__}, but the next step was compiled for {dtype} images "
        f"with {spec.channels} channels, as it returned at first.",
        "Make it return one kind of image, as Decode does if it is given a mode, or pass "
        f"compile=False. {KEEPING_CLASS_IDS}",
    )
