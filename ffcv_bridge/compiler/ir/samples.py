"""The three kinds of sample that transforms take, and the conversions between them."""

import ctypes
from abc import ABC, abstractmethod
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

Kind = Literal["pil", "numpy", "tensor"]
Layout = Literal["hwc", "chw"]  # A 2-D image counts as "hwc". A non-image has no layout.

KINDS: tuple[Kind, ...] = ("pil", "numpy", "tensor")
NATURAL_LAYOUT: dict[Kind | None, Layout] = {"pil": "hwc", "numpy": "hwc", "tensor": "chw"}
# The PIL modes that convert to an array without loss, keyed by their number of channels.
PLAIN_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
MAX_PIXELS = 250_000_000  # The largest camera sensors have 200 million.


class Deferred(ABC):
    """An image whose pixels are still to be computed, so they can be written to any address."""

    __slots__ = ()

    @property
    @abstractmethod
    def is_light(self) -> bool:
        """Whether it holds little memory, so that nothing is lost by writing it later."""

    @abstractmethod
    def describe_memory(self) -> tuple[tuple[int, ...], Any]:
        """Return the shape and dtype: a CHW tensor's if that is a torch dtype, else an array's."""

    @abstractmethod
    def write(self, address: int, interleaved: bool) -> None:
        """Write the values. If `interleaved`, a tensor's memory order is HWC."""

    @abstractmethod
    def evaluate(self) -> Any:
        """Return a new PIL image, array or tensor."""


class Lazy:
    """A value that passes for an array or a tensor, before its pixels are made."""

    __slots__ = ()

    def _defer(self) -> Deferred | None:
        """Return what writes its present values, if it need not become real for that."""
        raise NotImplementedError

    def _materialize(self, cause: str | None = None) -> Any:
        """Return the real value. A tensor turns into that. `cause` is for the log."""
        raise NotImplementedError


def is_lazy_image(value: Any) -> bool:
    """See `lazy/image.py`. Code may have given one other pixels, by assignment."""
    state = value.__dict__ if issubclass(type(value), Image.Image) else ()
    return "_lazy_node" in state and "_im" not in state and "im" not in state


def defer(value: Any) -> Deferred | None:
    """Return what writes a lazy value, if it need not become real for that."""
    if is_lazy_image(value):
        return value._lazy_node
    return value._defer() if issubclass(type(value), Lazy) else None


def materialize(value: Any) -> Any:
    if is_lazy_image(value):
        _ = value.im
    return value._materialize() if issubclass(type(value), Lazy) else value


def find_address(array: np.ndarray) -> int:
    """Return `array.ctypes.data`, several times as fast if the array is writable and contiguous."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def allocate_private(shape: tuple[int, ...], dtype: Any) -> tuple[Any, int]:
    """Return an uninitialised array, or a tensor for a torch dtype, and its address."""
    if isinstance(dtype, torch.dtype):
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        return tensor, tensor.data_ptr()
    array = np.empty(shape, dtype)
    return array, find_address(array)


def find_kind(sample: object) -> Kind | None:
    if isinstance(sample, Image.Image):
        return "pil"
    if isinstance(sample, np.ndarray):
        return "numpy"
    return "tensor" if isinstance(sample, torch.Tensor) else None


def guess_layout(
    shape: tuple[int, ...], likely: Layout | None, channels: int | None = None
) -> Layout | None:
    """Return `likely`, unless only the other end of `shape` is `channels` (default: 1, 3 or 4)."""
    if len(shape) != 3:
        return "hwc" if len(shape) == 2 else None
    first, last = (shape[axis] in ([channels] if channels else PLAIN_MODES) for axis in (0, 2))
    if first != last:
        return "chw" if first else "hwc"
    return likely or "hwc"


def to_array(value: object) -> np.ndarray:
    """View a tensor as an array, or copy a PIL image to an HWC array. Axes are not permuted."""
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    return np.atleast_3d(np.asarray(value)) if isinstance(value, Image.Image) else np.asarray(value)


def to_tensor(value: object) -> torch.Tensor:
    """Share an array's memory where torch can, else copy it. Axes are not permuted."""
    if isinstance(value, torch.Tensor):
        return value
    array = to_array(value)
    is_shareable = array.flags.writeable and all(stride >= 0 for stride in array.strides)
    return torch.from_numpy(array if is_shareable else array.copy())


def to_torch_dtype(dtype: object) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(0, dtype)).dtype


def to_numpy_dtype(dtype: Any) -> np.dtype:
    """Raises TypeError for the dtypes that only torch has."""
    if isinstance(dtype, torch.dtype):
        return torch.empty(0, dtype=dtype).numpy().dtype
    return np.dtype(dtype)


def name_dtype(dtype: Any) -> str:
    """Return the same name for a torch dtype and its NumPy equivalent, such as "uint8"."""
    return _name_dtype(dtype if isinstance(dtype, torch.dtype) else np.dtype(dtype))


@cache
def _name_dtype(dtype: object) -> str:
    """NumPy takes microseconds to print a dtype, and this runs several times for each sample."""
    return str(dtype).removeprefix("torch.")


def to_hwc_tensor(image: object) -> torch.Tensor:
    """View a PIL image, an HWC array or a CHW tensor as a plain HWC tensor."""
    if isinstance(image, torch.Tensor):
        return image.as_subclass(torch.Tensor).movedim(0, -1)
    return to_tensor(image)
