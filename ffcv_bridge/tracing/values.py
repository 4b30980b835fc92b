"""Converts between the images, arrays and tensors that traced code holds, and nodes."""

from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.codegen.executable import Source
from ffcv_bridge.ir.spec import InputSpec
from ffcv_bridge.kernels.lowering import PixelFormat
from ffcv_bridge.tracing.lazy_image import LazyImage, derive, find_node, fits_kernels
from ffcv_bridge.tracing.nodes import PIL_SPECS, Node

_MAX_CHANNELS = 4
_DTYPES: dict[Any, str] = {torch.uint8: "uint8", torch.float32: "float32"}
_DTYPES |= {np.dtype(name): name for name in _DTYPES.values()}
_make_spec = cache(InputSpec)


def find_spec(value: Any, is_mask: bool = False) -> Any:
    """Return the `InputSpec` of an image that kernels can take, or None. A mask is a 2-D array."""
    if type(value) is LazyImage and not (is_mask or value.info):  # The usual case, in short.
        return PIL_SPECS[len(value.mode)]
    if isinstance(value, Image.Image):
        return PIL_SPECS[len(value.mode)] if fits_kernels(value) and not is_mask else None
    cls: Any = type(value)
    if cls is np.ndarray and value.ndim == 3 - is_mask:
        kind, channels, cls = "numpy", 1 if is_mask else value.shape[2], torch.Tensor
    elif not is_mask and _is_image_tensor(value):
        kind, channels = "tensor", value.shape[0]
    else:
        return None
    if value.dtype not in _DTYPES or channels > _MAX_CHANNELS or not all(value.shape):
        return None
    return _make_spec(kind, _DTYPES[value.dtype], channels, cls, is_mask)


def _is_image_tensor(value: Any) -> bool:
    cls = type(value)
    is_known = cls is torch.Tensor or (cls.__name__ == "Image" and issubclass(cls, torch.Tensor))
    is_plain = is_known and value.is_cpu and value.layout == torch.strided
    return is_plain and value.ndim == 3 and not value.requires_grad


@cache
def find_pixel_format(spec: InputSpec) -> PixelFormat:
    return PixelFormat(spec.channels, getattr(torch, spec.dtype), is_planar=spec.kind == "tensor")


def start_node(value: Any, spec: InputSpec, is_kept: bool = False) -> Node:
    """Return a node for `value`. Unless `is_kept`, it must be used before `value` can change."""
    if spec.kind == "pil":
        return find_node(value)
    array = value.as_subclass(torch.Tensor).numpy() if spec.kind == "tensor" else value
    array = array.copy() if is_kept else np.ascontiguousarray(array)
    size = array.shape[1:] if spec.kind == "tensor" else array.shape[:2]
    return Node.start(Source(array, size, find_pixel_format(spec)), spec)


def finish_node(value: Any, node: Node) -> Any:
    """Return what the code gets for an operation on `value`. Only PIL images can stay lazy."""
    if node.spec.kind == "pil":
        return derive(value, node)
    result = node.evaluate()
    return result.reshape(node.size) if node.spec.is_mask else result
