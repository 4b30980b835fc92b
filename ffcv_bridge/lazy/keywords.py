"""Calls an albumentations transform, which takes arrays by keyword, as a Dataset's transform."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ffcv_bridge.adapters.base import unwrap_compiled
from ffcv_bridge.adapters.compositions import list_changed
from ffcv_bridge.adapters.torchvision.marking import find_role
from ffcv_bridge.compiler.ir.samples import materialize
from ffcv_bridge.lazy.array import LazyArray
from ffcv_bridge.lazy.hooks.albumentations import takes_lazy_arrays
from ffcv_bridge.lazy.hooks.pillow import find_pending
from ffcv_bridge.utils.errors import PipelineError


def call_by_keyword(transform: Any, image: str, target: str) -> Any:
    """Return a callable of an image, a pair or a dict. Other transforms stay as they are."""
    inner = unwrap_compiled(transform)
    module = getattr(type(inner).__call__, "__module__", "")
    return _ByKeyword(inner, image, target) if module.startswith("albumentations.") else transform


class _ByKeyword:
    def __init__(self, transform: Any, image: str, target: str) -> None:
        self.__wrapped__ = transform
        self._image = image
        self._target = target

    def __call__(self, first: Any, *target: Any) -> Any:
        if not target and isinstance(first, dict):
            others = {name: value for name, value in first.items() if name != self._image}
            image, others = self._call(first[self._image], others)
            return first | {self._image: image} | others
        if not target or isinstance(target[0], Mapping):
            image, others = self._call(first, target[0] if target else {})
            return (image, others) if target else image
        is_mask = isinstance(target[0], Image.Image) and not self._takes(self._target)
        name = "mask" if is_mask and len(target[0].getbands()) == 1 else self._target
        image, others = self._call(first, {name: target[0]})
        return image, others[name]

    def _call(self, image: Any, targets: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        transform = self.__wrapped__
        given = {}
        for name, value in targets.items():
            if name == "mask" or self._takes(name):
                given[name] = _make_array(value)
            elif find_role(name, value) and "boxes" in list_changed(transform):
                raise PipelineError(
                    f"albumentations would move the image, but not {name!r}.",
                    remedy="Name it in the Compose's additional_targets, or pass transforms= a "
                    "function that calls the Compose with its keywords.",
                )
        node = find_pending(image) if takes_lazy_arrays(transform) else None
        if node and image.mode == "RGB":
            pixels = LazyArray(node.as_kind("numpy"))
        else:
            pixels = _make_array(image)
        results = dict(transform(image=pixels, **given))
        return materialize(results.pop("image")), {**targets, **results}

    def _takes(self, name: str) -> bool:
        return name in self.__wrapped__.available_keys and name != "image"


def _make_array(value: Any) -> Any:
    return np.array(value) if isinstance(value, Image.Image) else value
