"""Converts a sample to the input type that a transform accepts: PIL image, array or tensor."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.compiler.ir.samples import (
    Kind,
    Layout,
    find_kind,
    guess_layout,
    name_dtype,
    to_array,
    to_tensor,
)
from ffcv_bridge.utils.errors import KEEPING_CLASS_IDS
from ffcv_bridge.utils.trees import Header, WithHeader


@dataclass(frozen=True)
class Conversion:
    """Converts a sample to a PIL image, a contiguous HWC array or a contiguous CHW tensor.

    With no `kind` the sample is unchanged, and with no `layout` its axes keep their order. Values
    change only on request: `to_unit` divides uint8 by 255, and `to_uint8` undoes that.
    """

    kind: Kind | None = None
    layout: Layout | None = None  # The layout of the input sample.
    rescale: Literal["to_unit", "to_uint8"] | None = None
    tensor_class: type[torch.Tensor] = torch.Tensor  # torchvision v2 dispatches on this.
    flattens: bool = False  # Whether to drop the axis of a single channel.
    to_number: bool = False  # Return a one-value sample as a number, ignoring the above.
    channels: int | None = None  # The channel count of the samples that gave `layout`.

    def __call__(self, sample: Any) -> Any:
        if type(sample) is WithHeader:
            return apply_header(self(sample[0]), sample[1])
        if self.to_number:
            return sample.item()
        image = self._convert(sample)
        if not self.flattens:
            return image
        axis = 0 if self.kind == "tensor" else 2
        return image.squeeze(axis) if image.ndim == 3 and image.shape[axis] == 1 else image

    def _convert(self, sample: Any) -> Any:
        if type(sample) is np.ndarray and self.kind == "numpy" and self.rescale is None:
            is_hwc = self.layout == "hwc" and sample.shape[2:] == (self.channels,)
            if (is_hwc or self.layout is None) and sample.flags.carray:
                return sample  # The usual case, which this decides several times as fast.
        is_pil = isinstance(sample, Image.Image)
        if self.kind is None or (is_pil and self.kind == "pil"):
            return sample
        layout = "hwc" if is_pil else self.layout
        self._check(sample)
        if self.rescale == "to_uint8":
            sample = sample.mul(255).round_().clamp_(0, 255).to(torch.uint8)
        if self.kind == "tensor":
            tensor = to_tensor(sample)
            if layout == "hwc":
                tensor = tensor[None] if tensor.ndim == 2 else tensor.permute(2, 0, 1)
            tensor = tensor.contiguous()
            if self.rescale == "to_unit":
                return tensor.float().div_(255)
            is_right = type(tensor) is self.tensor_class
            return tensor if is_right else tensor.as_subclass(self.tensor_class)
        array = to_array(sample)
        array = array.transpose(1, 2, 0) if layout == "chw" else array
        if self.kind == "numpy":
            flags = array.flags
            return array if flags.c_contiguous and flags.writeable else array.copy()
        return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)

    def _check(self, sample: Any) -> None:
        """Raise if `sample` differs in layout or dtype from the first samples, which set both."""
        if isinstance(sample, Image.Image):
            if self.rescale is None:
                return
            sample = to_array(sample)
        elif find_kind(sample) is None:
            raise ChangedSample(f"a {type(sample).__name__}", "arrays or tensors")
        elif self.layout and self.channels and self._is_transposed(sample.shape):
            raise ChangedSample(f"of shape {tuple(sample.shape)}", self.layout.upper())
        if self.rescale is not None:
            dtype = name_dtype(sample.dtype)
            wanted = "uint8" if self.rescale == "to_unit" else "float"
            if wanted not in dtype:
                raise ChangedSample(dtype, wanted)

    def _is_transposed(self, shape: tuple[int, ...]) -> bool:
        if len(shape) == 3 and shape[0 if self.layout == "chw" else 2] == self.channels:
            return False  # The usual case, which this decides several times as fast.
        return guess_layout(shape, self.layout, self.channels) != self.layout


def apply_header(image: object, header: Header) -> Any:
    if isinstance(image, Image.Image):
        image.format = header.format
        image.info = header.info
    return image


class ChangedSample(TypeError):
    """A sample differs from the first samples, for which its conversion was chosen."""

    def __init__(self, found: str, expected: str) -> None:
        super().__init__(
            f"its input is {found}, but the first samples were {expected}. Make the step before it "
            "return one kind of image, as Decode does if it is given a mode. "
            + KEEPING_CLASS_IDS.removesuffix(".")
        )
