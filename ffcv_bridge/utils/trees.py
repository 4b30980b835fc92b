"""Helpers for trees of nested lists, tuples and dicts, which a sample or a batch may be."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image


class Header(NamedTuple):
    """The attributes of a PIL image that come from its file."""

    format: str | None
    info: dict[Any, object]


class WithHeader(tuple[Any, ...]):
    """An image and its `Header`, on their way to a transform. `Conversion` makes one of them."""


class JpegSizes(NamedTuple):
    length: int  # Of the file, in bytes.
    height: int
    width: int


class Jpeg(tuple[Any, ...]):
    """A sound JPEG on its way to traced code: its bytes with any seek table, and `JpegSizes`."""


_BRANCHES = frozenset([dict, list, tuple, WithHeader, Jpeg])


def map_leaves(function: Callable[[Any], object], tree: Any) -> Any:
    """Apply `function` to each leaf of nested lists, tuples and dicts. Subclasses are leaves."""
    cls = type(tree)
    if cls not in _BRANCHES:
        return function(tree)
    if cls is dict:
        return {name: map_leaves(function, branch) for name, branch in tree.items()}
    # Most items are leaves, such as the numbers of a box, which this spares a call each.
    return cls(
        [map_leaves(function, item) if type(item) in _BRANCHES else function(item) for item in tree]
    )


def list_leaves(tree: object) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def copy_sample(sample: object) -> Any:
    return map_leaves(_copy_leaf, sample)


def copy_pixels(tree: object) -> object:
    """Copy the images, arrays and tensors. Other leaves may be impossible to copy."""
    kinds = Image.Image, np.ndarray, torch.Tensor
    return map_leaves(lambda leaf: _copy_leaf(leaf) if isinstance(leaf, kinds) else leaf, tree)


def _copy_leaf(leaf: object) -> object:
    if type(leaf) in (int, float, str, JpegSizes):
        return leaf
    if type(leaf) is np.ndarray and not leaf.dtype.hasobject:  # Several times as fast when small.
        return leaf.copy("K")
    if type(leaf) is Image.Image:  # `deepcopy` would copy its pixels twice, through bytes.
        return leaf.copy()
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)
