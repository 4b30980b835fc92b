"""Replacements for the library functions that would otherwise need a lazy image's pixels."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance

from ffcv_bridge.adapters import pillow
from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.caching import cached_property
from ffcv_bridge.calling.describing import describe
from ffcv_bridge.codegen.builder import Part
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.spec import InputSpec
from ffcv_bridge.tracing.lazy_image import LazyImage, make_lazy, record
from ffcv_bridge.tracing.log import current
from ffcv_bridge.tracing.nodes import Node
from ffcv_bridge.tracing.programs import Fragment
from ffcv_bridge.tracing.values import find_pixel_format, find_spec, start_node

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"


class Override:
    """Has its own behaviour when called, and otherwise passes for the function or class."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = original, call

    def __call__(self, *args: Any, **kw: Any) -> Any:
        return self._call(*args, **kw) if args else self.__wrapped__(**kw)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:  # torchvision v2 looks kernels up by their function.
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self.__wrapped__)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self.__wrapped__)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (self.__wrapped__,)

    def __reduce__(self) -> Any:
        return next, (iter([self.__wrapped__]),)


def list_overrides() -> dict[int, Override]:
    """Return the overrides for the libraries that are imported, by the id of what they replace."""
    calls: dict[Any, Callable[..., Any]] = {Image.fromarray: _from_array}
    for module, readers in pillow.FUNCTIONS.items():
        for name, reader in readers.items():
            if function := getattr(sys.modules.get(module), name, None):
                label = f"{module.rpartition('.')[2]}.{name}"
                calls[function] = functools.partial(record, label, reader, function)
    for name in pillow.ENHANCERS:
        calls[getattr(ImageEnhance, name)] = functools.partial(_make_enhancer, name)
    for package in (_V1, _V2):
        for name, class_name in _CONVERSIONS.items():
            if function := getattr(sys.modules.get(f"{package}.functional"), name, None):
                calls[function] = functools.partial(_convert, name, class_name, function)
    return {id(original): Override(original, call) for original, call in calls.items()}


def _from_array(array: Any, *args: Any, **kw: Any) -> Any:
    """Pillow copies an RGB array too. A grey image shares its array's memory, so it stays real."""
    is_rgb = type(array) is np.ndarray and array.dtype == np.uint8 and array.shape[2:] == (3,)
    if args or kw or not (is_rgb and array.size):
        return Image.fromarray(array, *args, **kw)
    return make_lazy(Node.of_pixels(array.copy()))


def _make_enhancer(name: str, image: Any) -> Any:
    cls = getattr(ImageEnhance, name)
    return _LazyEnhancer(cls, image) if type(image) is LazyImage else cls(image)


class _LazyEnhancer:
    """Pillow's enhancers compute a degenerate image when they are built. This one puts that off."""

    __class__ = property(lambda self: self._cls)

    def __init__(self, cls: type, image: LazyImage) -> None:
        self._cls, self.image, self._first = cls, image, image
        self._snapshot = make_lazy(start_node(image, find_spec(image)), dict(image.info))

    def enhance(self, factor: Any) -> Any:
        is_changed = self.image is not self._first or "degenerate" in vars(self)
        if is_changed or type(self.image) is not LazyImage:
            return Image.blend(self.degenerate, self.image, factor)
        name = self._cls.__name__
        reader = functools.partial(pillow.read_enhance, name)
        return record(f"ImageEnhance.{name}", reader, self._enhance, self.image, factor)

    def _enhance(self, image: Image.Image, factor: Any) -> Image.Image:
        return self._cls(image).enhance(factor)

    @cached_property
    def degenerate(self) -> Image.Image:
        degenerate = self._cls(self._snapshot).degenerate
        return self._first if degenerate is self._snapshot else degenerate


_CONVERSIONS = {"normalize": "Normalize", "pil_to_tensor": "PILToTensor", "to_tensor": "ToTensor"}


def _convert(name: str, class_name: str, library: Any, value: Any, *args: Any, **kw: Any) -> Any:
    """Run one of torchvision's conversions as the transform that calls it."""
    spec, fragment = find_spec(value), None
    if (
        spec
        and spec.tensor_class is torch.Tensor
        and (spec.kind == "tensor") == (name == "normalize")
    ):
        try:
            settings = _freeze_statistics(*args, **kw) if name == "normalize" else (*args, *kw)
            fragment = _find_conversion(class_name, spec, torch.get_default_dtype(), *settings)
        except UNEXPECTED_RELEASE:  # The library raises its own error for bad arguments.
            fragment = None
    if fragment is None:
        return library(value, *args, **kw)
    if current.log:
        current.log.compiled.add(f"functional.{name}")
    return start_node(value, spec).then(fragment).evaluate()


def _freeze_statistics(mean: Any, std: Any, inplace: bool = False) -> tuple[Any, ...]:
    if inplace or not all(type(each) in (list, tuple) for each in (mean, std)):
        raise TypeError
    if not all(isinstance(each, int | float) for each in (*mean, *std)) or not all(std):
        raise ValueError
    return tuple(mean), tuple(std)


@functools.lru_cache(maxsize=64)
def _find_conversion(class_name: str, given: InputSpec, _: Any, *settings: Any) -> Fragment | None:
    try:
        described = describe(getattr(sys.modules[_V1], class_name)(*settings), given)
        return Fragment([Part(described.reading)], find_pixel_format(given), described.result)
    except d.Declined:
        return None
