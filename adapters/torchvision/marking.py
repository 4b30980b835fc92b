"""Marks stored masks for torchvision v2, and refuses targets that it would leave misaligned.

v2 goes by class. It takes any PIL image for a photo, and blends its values. It passes over lists,
dicts and arrays, so boxes in them stay where they were while the image moves.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.adapters.base import unwrap_compiled
from ffcv_bridge.adapters.compositions import list_changed
from ffcv_bridge.adapters.torchvision.settings import V2, is_v2
from ffcv_bridge.adapters.torchvision.targets import find_classes, wrap_mask
from ffcv_bridge.compiler.ir.roles import Role
from ffcv_bridge.compiler.ir.samples import find_kind, to_array, to_tensor
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.trees import list_leaves

_MASK_NAME = re.compile("mask|seg|label|annot|trimap", re.IGNORECASE)
_COORDINATE_NAME = re.compile(r"(x|[xy]_?(\d|min|max)|left|top)$", re.IGNORECASE)
_MAX_COLUMNS = 8  # Of a row of coordinates.
_POINT_CLASSES = ("BoundingBoxes", "KeyPoints")
_INDEX_MODES = ("1", "P")


def mark_for_v2(transform: object, names: Sequence[str] | None, remedy: str) -> Any:
    """Return a callable that marks the targets before v2's code gets them, or else `transform`.

    `names` are those of the arguments, the image's first, or None if the argument is a dict.
    """
    inner = unwrap_compiled(transform)
    return _Marking(inner, names, remedy) if is_v2(inner) else transform


def find_role(name: str, target: object) -> Role | None:
    """Return what a whole target holds that must stay aligned with its image, if anything."""
    role: Role | None = None
    for leaf in list_leaves(target):
        if type(leaf).__name__ in _POINT_CLASSES:
            return "boxes"
        shape = getattr(leaf, "shape", ())
        if find_kind(leaf) == "pil" or sum(side > _MAX_COLUMNS for side in shape) > 1:
            role = "mask"
    is_mask_alone = role and find_kind(target)
    return "boxes" if not is_mask_alone and _holds_coordinates(name, target) else role


class _Marking:
    def __init__(self, transform: Any, names: Sequence[str] | None, remedy: str) -> None:
        self.__wrapped__ = transform
        self._names = names
        self._remedy = remedy

    def __call__(self, *inputs: Any) -> Any:
        """The user's own children at the start of a `Compose` get the targets as stored."""
        rest = self.__wrapped__
        compose = sys.modules[V2].Compose
        while rest.__class__ is compose and not is_v2(rest.transforms[0]):
            first, *others = rest.transforms
            results = first(*inputs)
            if not others:
                return results
            inputs = results if len(inputs) > 1 else (results,)
            rest = compose(others)
        return rest(*self._mark_all(inputs, rest))

    def _mark_all(self, inputs: Sequence[object], transform: object) -> list[Any]:
        if self._names is None:
            (record,) = inputs
            if not isinstance(record, dict):
                return [record]
            names = list(record)
            values = list(record.values())
            first = next((name for name in ("image", *names) if _is_photo(record.get(name))), None)
        else:
            names = list(self._names)
            values = list(inputs)
            first = names[0]
        for place, (name, value) in enumerate(zip(names, values, strict=False)):
            if name != first:
                values[place] = self._mark(name, value)
                self._check_moves(name, values[place], transform)
        return values if self._names else [dict(zip(names, values, strict=True))]

    def _mark(self, name: object, value: Any, is_stored: bool = True) -> Any:
        """Only a field's own value can be in doubt: the user's code has put images in a dict."""
        if type(value) is dict:
            return {key: self._mark(key, part, is_stored=False) for key, part in value.items()}
        is_named = isinstance(name, str) and bool(_MASK_NAME.search(name))
        if not isinstance(value, Image.Image):
            is_plain = type(value) in (np.ndarray, torch.Tensor) and value.ndim >= 2
            return wrap_mask(to_tensor(value)) if is_plain and is_named else value
        is_grey = len(value.getbands()) == 1
        if value.mode in _INDEX_MODES or (is_grey and is_named):
            return wrap_mask(to_tensor(to_array(value)).permute(2, 0, 1))
        is_photo = value.mode == "F" or value.format == "JPEG" or not (is_grey or is_named)
        if is_photo or not is_stored:
            return value
        raise PipelineError(
            f"torchvision v2 would take {name!r} for a photo, but it may be a mask, whose classes "
            "it would blend.",
            remedy=f"{self._remedy} makes a tv_tensors.Mask or a tv_tensors.Image of it.",
        )

    def _check_moves(self, name: object, value: object, transform: object) -> None:
        if _holds_coordinates(name, value) and "boxes" in list_changed(transform):
            raise PipelineError(
                f"torchvision v2 would move the image, but not the numbers in {name!r}.",
                remedy=f"{self._remedy} makes tv_tensors of them, such as BoundingBoxes. If they "
                "are no coordinates, transform the image alone.",
            )


def _is_marked(value: object) -> bool:
    return isinstance(value, torch.Tensor) and type(value) is not torch.Tensor


def _is_photo(value: object) -> bool:
    return isinstance(value, Image.Image | find_classes().Image)


def _holds_coordinates(name: Any, value: Any) -> bool:
    """Whether plain numbers in it may be coordinates. A label, or a vector of weights, is not."""
    if isinstance(value, Mapping):
        if any(type(part).__name__ in _POINT_CLASSES for part in value.values()):
            # Whoever made those has chosen what moves.
            return False
        return any(_holds_coordinates(key, part) for key, part in value.items())
    if isinstance(value, Real):
        return isinstance(name, str) and bool(_COORDINATE_NAME.match(name))
    if find_kind(value) == "pil" or _is_marked(value):
        return False
    if find_kind(value) is not None:
        return value.ndim > 1 or (value.ndim == 1 and _are_coordinates(name, value.tolist()))
    if not isinstance(value, list | tuple):
        return False
    if all(isinstance(part, Real) for part in value):
        return _are_coordinates(name, value)
    return any(_holds_coordinates(name, part) or _is_row(part) for part in value)


def _is_row(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(part, Real) for part in value)


def _are_coordinates(name: object, numbers: Sequence[object]) -> bool:
    is_label = isinstance(name, str) and "label" in name.lower()
    return len(numbers) > 1 and not (is_label or set(numbers) <= {0, 1})
