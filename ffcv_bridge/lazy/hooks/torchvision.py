"""Hooks on torchvision's functions for images and tensors, in v1 and v2."""

import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.adapters.torchvision import functional
from ffcv_bridge.adapters.torchvision.functional import TensorImage
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.lazy.hooks.patching import Library, hook
from ffcv_bridge.lazy.hooks.pillow import find_pending, hook_all, takes_snapshot
from ffcv_bridge.lazy.image import find_node, make_lazy
from ffcv_bridge.lazy.nodes import MAX_CHANNELS, Node
from ffcv_bridge.lazy.recording import CHEAP, note_declined, read_call
from ffcv_bridge.lazy.scope import limit_memory, scope
from ffcv_bridge.lazy.tables import map_values
from ffcv_bridge.lazy.tensor import LazyTensor, Pixels, make_tensor, snapshot
from ffcv_bridge.lazy.tensor_calls import record_pixels

_V1 = "torchvision.transforms"
_V2 = "torchvision.transforms.v2.functional"


def _find_pixels(value: Any) -> Pixels | None:
    """torchvision unwraps its own classes before it calls a function for tensors."""
    is_lazy = isinstance(value, LazyTensor) and value.mimicked is torch.Tensor
    return value._lazy_pixels if is_lazy and not torch._C._is_tracing() else None


def _call_on_tensor(
    name: str, reader: functional.Reader, is_v2: bool, library: Library, *args: Any, **kw: Any
) -> object:
    """Return `library(*args, **kw)`, as a lazy tensor if `reader` understands the call."""
    if not args or not (isinstance(args[0], LazyTensor) or scope.is_active):
        return library(*args, **kw)
    tensor, *rest = args
    pixels = _find_pixels(tensor)
    try:
        call = read_call(reader, TensorImage.describe(tensor, is_v2), *rest, **kw)
        if pixels is None and call.template.is_cheap:
            raise d.Declined(CHEAP)
        if pixels is None:
            limit_memory()
        if (given := pixels or snapshot(tensor)) is None:
            raise d.Declined("kernels take plain tensors on the CPU")
        if torch._C._is_any_autocast_enabled():
            raise d.Declined("autocast is on")
        result = record_pixels(name, call, given, lambda probe: library(probe, *rest, **kw), is_v2)
        return make_tensor(result)
    except (d.Declined, *UNEXPECTED_RELEASE) as reason:  # The library has its own errors.
        if pixels is None and getattr(tensor, "is_floating_point", None):
            note_declined(name, "a tensor", reason)
    return library(*args, **kw)


def _map_values(name: str, library: Library, *args: Any, **kw: Any) -> object:
    """Record a function that maps each value by itself."""
    if args and (pixels := _find_pixels(args[0])) and pixels.axes is None:
        tensor, *rest = args
        is_normalize = "normalize" in name
        try:
            statistics = _read_statistics if is_normalize else None
            mapped = map_values(name, library, pixels, tuple(rest), kw, statistics)
            if mapped is None:
                return tensor
            if not (is_normalize and _is_in_place(*rest, **kw)):
                return make_tensor(mapped)
            if tensor._replace_pixels(mapped._replace(is_cropped=pixels.is_cropped)):
                return tensor
        except (d.Declined, TypeError):
            pass
    return library(*args, **kw)


def _read_statistics(mean: Any, std: Any, inplace: object = False) -> tuple[Any, Any]:
    return mean, std


def _is_in_place(mean: Any, std: Any, inplace: object = False) -> bool:
    return bool(inplace)


def read_image(image: Any) -> Pixels | None:
    """Return a PIL image as the uint8 tensor that shares the memory of its array."""
    if (node := find_pending(image)) is None and not takes_snapshot(image):
        return None
    node = (node or find_node(image)).as_kind("tensor")
    return Pixels((node,), is_interleaved=node.spec.channels > 1)


def _pil_to_tensor(library: Library, pic: Any) -> object:
    if (pixels := read_image(pic)) is None:
        return library(pic)
    if scope.log:
        scope.log.note_compiled("pil_to_tensor", f"PIL {pic.mode}")
    return make_tensor(pixels)


def _to_tensor(library: Library, pic: Any) -> object:
    pixels = read_image(pic)
    is_array = type(pic) is np.ndarray and scope.is_active and pic.dtype == np.uint8
    if is_array and pic.ndim == 3 and pic.size and pic.shape[2] <= MAX_CHANNELS:
        limit_memory()
        pixels = Pixels((Node.of_pixels(pic.copy(), "tensor"),))
    if pixels is None:
        return library(pic)
    try:
        mapped = map_values("to_tensor", _convert_as_array(library), pixels, (), {})
    except d.Declined:
        return library(pic)
    assert mapped is not None
    return make_tensor(mapped._replace(is_interleaved=False))


@cache
def _convert_as_array(to_tensor: Library) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda image: to_tensor(image.movedim(0, 2).numpy())


def _to_pil_image(library: Library, pic: Any, mode: object = None) -> object:
    pixels = pic._lazy_pixels if isinstance(pic, LazyTensor) else None
    if pixels and not pixels.is_batch and pixels.axes is None:
        node = pixels.nodes[0]
        # A grey image would share the tensor's memory.
        if node.dtype is torch.uint8 and node.spec.channels == 3 and mode in (None, "RGB"):
            return make_lazy(node.as_kind("pil"))
    return library(pic, mode)


def _hook_tensor_functions(
    module: ModuleType, readers: dict[str, functional.Reader], tables: tuple[str, ...], is_v2: bool
) -> None:
    for name, reader in readers.items():
        label = name.strip("_").removesuffix("_image")
        hook(module, name, partial(_call_on_tensor, label, reader, is_v2))
    for name in tables:
        hook(module, name, partial(_map_values, name.removesuffix("_image")))


def _install_v1(module: ModuleType) -> None:
    hook(module, "pil_to_tensor", _pil_to_tensor)
    hook(module, "to_pil_image", _to_pil_image)
    hook(module, "to_tensor", _to_tensor)
    hook_all(sys.modules[f"{_V1}._functional_pil"], "", functional.ON_IMAGES)
    tensors = sys.modules[f"{_V1}._functional_tensor"]
    _hook_tensor_functions(tensors, functional.V1, ("convert_image_dtype", "normalize"), False)


def _install_v2(module: ModuleType) -> None:
    for name in ("_augment", "_color", "_geometry", "_misc"):
        tables = "normalize_image", "to_dtype_image"
        _hook_tensor_functions(sys.modules[f"{_V2}.{name}"], functional.V2, tables, True)


INSTALLERS = {f"{_V1}.functional": _install_v1, _V2: _install_v2}
