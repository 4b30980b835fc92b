"""Hooks on albumentations' transforms and functions.

Inside a composition the image is a `LazyArray`. Geometric transforms draw in the library, which
also moves the masks, boxes and keypoints, and end in hooked functions. For other transforms, see
`keyed.py`. Any transform that is neither gets real pixels.
"""

import contextlib
import sys
import weakref
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.albumentations import functional
from ffcv_bridge.adapters.albumentations.adapter import AlbumentationsAdapter
from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import materialize
from ffcv_bridge.lazy.array import LazyArray, wrap_array
from ffcv_bridge.lazy.hooks.keyed import TorchSeed, apply_keyed
from ffcv_bridge.lazy.hooks.patching import Library, hook, is_hooked
from ffcv_bridge.lazy.recording import note_forcing, read_call, record
from ffcv_bridge.lazy.scope import limit_memory, scope
from ffcv_bridge.lazy.tensor import Pixels, make_tensor

# A larger image is read in place, as a crop may need little of it. Its result is then made at once.
_MAX_SNAPSHOT_BYTES = 1 << 21
_COMPOSITIONS = ("Compose", "OneOf", "OneOrOther", "RandomOrder", "Sequential", "SomeOf")

_adapter: Any = None  # An `AlbumentationsAdapter`, once the hooks are installed.
_passing: set[type] = set()  # The classes that pass a lazy image on to their children.
_geometric: set[type] = set()
_filtered = weakref.WeakKeyDictionary[Any, Any]()  # Each processor's last arguments and result.


def takes_lazy_arrays(transform: Any) -> bool:
    return _adapter is not None and _adapter.owns(transform) and _is_hooked_call(transform)


def _is_hooked_call(transform: Any) -> bool:
    return is_hooked(type(transform).__call__)


def _enter(handle: Library, library: Library, transform: Any, *args: Any, **data: Any) -> object:
    """Return lazy arrays only to a caller that has passed one."""
    image = data.get("image")
    is_inside = type(image) is LazyArray
    if not (is_inside or scope.is_active):
        return library(transform, *args, **data)
    TorchSeed.follow(_adapter, transform)
    is_large = type(image) is np.ndarray and image.nbytes > _MAX_SNAPSHOT_BYTES
    if not is_inside:
        limit_memory()
    if args or not (is_inside or type(image := wrap_array(image, is_large)) is LazyArray):
        return library(transform, *args, **data)
    result = handle(library, transform, data | {"image": image})
    is_whole = not is_inside and type(result) is dict
    if is_whole and (is_large or type(result.get("image")) is LazyArray) and "image" in result:
        result["image"] = materialize(result["image"])
    return result


def _call_composition(library: Library, composition: Any, data: dict[str, Any]) -> object:
    """A loader has tried the code, so knows that it reads no parameters that kernels draw."""
    if (scope.is_seeded or not _adapter.hooks_children) and "force_apply" not in data:
        with contextlib.suppress(d.Declined):
            return apply_keyed(_adapter, composition, data)
    if type(composition) in _passing and all(map(_is_hooked_call, composition.transforms)):
        return library(composition, **data)
    return _call_on_pixels(library, composition, data, "it runs whole in its library")


def _call_transform(library: Library, transform: Any, data: dict[str, Any]) -> object:
    cls = type(transform)
    if cls in _geometric and _adapter.name_class(transform):
        return library(transform, **data)
    if _adapter.name_class(transform) is None or not (_adapter.hooks_children or transform.p >= 1):
        return _call_on_pixels(library, transform, data, "there is no kernel for it")
    is_forced = data.pop("force_apply", False)
    if _adapter.hooks_children and not transform.should_apply(force_apply=is_forced):
        transform.params = {}
        return data
    try:
        return apply_keyed(_adapter, transform, data)
    except d.Declined as declined:
        return _call_on_pixels(library, transform, data | {"force_apply": True}, declined)


def _call_on_pixels(
    library: Library, transform: Any, data: dict[str, Any], reason: object
) -> object:
    image = data["image"]
    if scope.log:
        scope.log.note_transform(type(transform).__name__, image.node.spec, str(reason))
    result = library(transform, **data | {"image": materialize(image)})
    if type(result) is dict and "image" in result:
        result["image"] = wrap_array(result["image"])
    return result


def _call_function(
    name: str, reader: functional.Reader, library: Library, *args: Any, **kw: Any
) -> object:
    """Return `library(*args, **kw)`, as a lazy array if it got one and `reader` understands it."""
    if not args or type(image := args[0]) is not LazyArray:
        return library(*args, **kw)
    node = image.node
    try:
        call = read_call(reader, node.spec, node.size, *args[1:], **kw)
        node, _ = record(name, call, node, lambda probe: library(probe.evaluate(), *args[1:], **kw))
    except (d.Declined, *UNEXPECTED_RELEASE):  # The library has its own errors.
        note_forcing(name, node)
        return wrap_array(library(materialize(image), *args[1:], **kw))
    return LazyArray(node)


def _filter_boxes(library: Library, processor: Any, rows: Any, shape: Any) -> object:
    """A composition filters the boxes after each child, though most children leave them alone."""
    if not (scope.is_active and type(rows) is np.ndarray):
        return library(processor, rows, shape)
    key = rows.tobytes(), rows.shape, rows.dtype, repr(shape), repr(vars(processor.params))
    if (last := _filtered.get(processor)) is None or last[0] != key:
        last = _filtered[processor] = key, library(processor, rows, shape).copy()
    return last[1].copy()


def _make_contiguous(library: Library, value: Any) -> object:
    return value if type(value) is LazyArray else library(value)


def _make_tensor(library: Library, transform: Any, img: Any, **params: Any) -> object:
    if type(img) is not LazyArray:
        return library(transform, img, **params)
    if scope.log:
        scope.log.note_transform(type(transform).__name__, img.node.spec)
    return make_tensor(Pixels((img.node.as_kind("tensor"),), is_interleaved=img.shape[2] > 1))


def _count_reset(library: Library, *args: Any, **kw: Any) -> object:
    TorchSeed.resets += 1
    return library(*args, **kw)


def _install(package: ModuleType) -> None:
    global _adapter
    adapter = find_adapter(object.__new__(package.Compose))
    assert isinstance(adapter, AlbumentationsAdapter)
    if not hasattr(package.BasicTransform, "set_random_state"):
        return
    _adapter = adapter
    hook(torch.random, "manual_seed", _count_reset)
    compositions = [getattr(package, name) for name in _COMPOSITIONS if hasattr(package, name)]
    for cls in compositions:
        hook(cls, "__call__", partial(_enter, _call_composition))
    hook(package.BasicTransform, "__call__", partial(_enter, _call_transform))
    if adapter.hooks_children:
        _passing.update(compositions)
        hook(package.core.bbox_utils.BboxProcessor, "filter", _filter_boxes)
        _install_functions(package)


def _install_functions(package: ModuleType) -> None:
    """Geometric transforms get lazy arrays only if every function that they may call is hooked."""
    is_complete = hook(package.core.utils, "ensure_contiguous_output", _make_contiguous)
    for module_name, readers in functional.READERS.items():
        module = sys.modules.get(module_name)
        for name, reader in readers.items():
            is_complete &= bool(
                module and hook(module, name, partial(_call_function, name, reader))
            )
    if is_complete:
        classes = (getattr(package, name, None) for name in functional.TRANSFORMS)
        _geometric.update(filter(None, classes))


def _install_conversion(module: ModuleType) -> None:
    if _geometric and hook(module.ToTensorV2, "apply", _make_tensor):
        _geometric.add(module.ToTensorV2)


INSTALLERS = {"albumentations": _install, "albumentations.pytorch": _install_conversion}
