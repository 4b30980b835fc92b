"""The three kinds of sample that transforms take, and the conversions between them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

Kind = Literal["pil", "numpy", "tensor"]
Layout = Literal["hwc", "chw"]  # A 2-D image counts as "hwc"; what is no image has no layout.

KINDS: tuple[Kind, ...] = ("pil", "numpy", "tensor")
NATURAL_LAYOUT: dict[Kind | None, Layout] = {"pil": "hwc", "numpy": "hwc", "tensor": "chw"}
# The PIL modes that an array stands for without loss, by their number of channels.
PLAIN_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def find_kind(sample: Any) -> Kind | None:
    if isinstance(sample, Image.Image):
        return "pil"
    if isinstance(sample, np.ndarray):
        return "numpy"
    return "tensor" if isinstance(sample, torch.Tensor) else None


def guess_layout(
    shape: tuple[int, ...], likely: Layout | None, channels: int | None = None
) -> Layout | None:
    """Go by `likely` unless only the other end of `shape` has `channels`, or else 1, 3 or 4."""
    if len(shape) != 3:
        return "hwc" if len(shape) == 2 else None
    first, last = (shape[axis] in ([channels] if channels else PLAIN_MODES) for axis in (0, 2))
    if first != last:
        return "chw" if first else "hwc"
    return likely or "hwc"


def to_array(value: Any) -> np.ndarray:
    """View a tensor as an array, or copy a PIL image to an HWC one. No axis moves."""
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    return np.atleast_3d(np.asarray(value)) if isinstance(value, Image.Image) else np.asarray(value)


def to_tensor(value: Any) -> torch.Tensor:
    """Share the memory of an array where torch can, else copy it. No axis moves."""
    if isinstance(value, torch.Tensor):
        return value
    array = to_array(value)
    is_shareable = array.flags.writeable and all(stride >= 0 for stride in array.strides)
    return torch.from_numpy(array if is_shareable else array.copy())


def to_torch_dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(0, dtype)).dtype


def to_numpy_dtype(dtype: Any) -> np.dtype:
    """Raises TypeError for the types that only torch has."""
    if isinstance(dtype, torch.dtype):
        return torch.empty(0, dtype=dtype).numpy().dtype
    return np.dtype(dtype)


def name_dtype(dtype: Any) -> str:
    """Spell torch's and NumPy's types alike, as in "uint8"."""
    return str(dtype if isinstance(dtype, torch.dtype) else np.dtype(dtype)).removeprefix("torch.")


@dataclass(frozen=True)
class Conversion:
    """Makes a PIL image, a contiguous HWC array or a contiguous CHW tensor of a sample.

    With no `kind` the sample is left as it is, and with no `layout` its axes are. Values change
    only on request: `to_unit` divides uint8 by 255, and `to_levels` undoes that.
    """

    kind: Kind | None = None
    layout: Layout | None = None  # Of the sample that comes in.
    rescale: Literal["to_unit", "to_levels"] | None = None
    tensor_class: type[torch.Tensor] = torch.Tensor  # torchvision v2 goes by a tensor's class.
    flattens: bool = False  # Whether to drop the axis of a single channel.
    to_number: bool = False  # Instead of all the above, for a sample that is one value.
    channels: int | None = None  # Of the samples that `layout` was learnt from.

    def __call__(self, sample: Any) -> Any:
        if self.to_number:
            return sample.item()
        if self.flattens:
            image, axis = replace(self, flattens=False)(sample), 0 if self.kind == "tensor" else 2
            return image.squeeze(axis) if image.ndim == 3 and image.shape[axis] == 1 else image
        is_pil = isinstance(sample, Image.Image)
        if self.kind is None or (is_pil and self.kind == "pil"):
            return sample
        layout = "hwc" if is_pil else self.layout
        self._check(sample)
        if self.rescale == "to_levels":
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
            return np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])
        return Image.fromarray(array[:, :, 0] if array.shape[2:] == (1,) else array)

    def _check(self, sample: Any) -> None:
        """The layout and the scale were learnt from the first samples, and this one may differ."""
        if isinstance(sample, Image.Image):
            if self.rescale is None:
                return
            sample = to_array(sample)
        elif find_kind(sample) is None:
            raise ChangedSample(f"a {type(sample).__name__}", "arrays or tensors")
        elif self.layout and self.channels and self._is_transposed(sample.shape):
            raise ChangedSample(f"of shape {tuple(sample.shape)}", self.layout.upper())
        if self.rescale is not None:
            dtype, wanted = (
                name_dtype(sample.dtype),
                "uint8" if self.rescale == "to_unit" else "float",
            )
            if wanted not in dtype:
                raise ChangedSample(dtype, wanted)

    def _is_transposed(self, shape: tuple[int, ...]) -> bool:
        return guess_layout(shape, self.layout, self.channels) != self.layout


class ChangedSample(TypeError):
    """A sample is unlike those that its conversion was chosen for."""

    def __init__(self, found: str, expected: str) -> None:
        super().__init__(
            f"its input is {found}, but the first samples were {expected}. Make the step before it "
            "return one kind of image, as Decode does if it is given a mode"
        )
