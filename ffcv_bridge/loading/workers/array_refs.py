"""Passes samples through a shared byte buffer, so that only small `ArrayRef`s are pickled."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.adapters import transformers
from ffcv_bridge.compiler.ir.samples import (
    PLAIN_MODES,
    Deferred,
    defer,
    find_address,
    find_kind,
    materialize,
    to_array,
    to_numpy_dtype,
    to_torch_dtype,
)
from ffcv_bridge.utils.trees import Jpeg, copy_sample, map_leaves

Slot = tuple[int, int]  # The offsets at which some free memory starts and stops.
Pickling = bool | tuple[bool, ...]  # Whether to pickle a sample, or else each item of its tuple.


@dataclass(frozen=True)
class PickledSample:
    """A value that is pickled whole. In a buffer, its images and tensors would lose their class."""

    value: object


def mark_pickled(sample: Any, pickling: Pickling) -> object:
    if isinstance(pickling, tuple):
        return tuple(map(mark_pickled, sample, pickling))
    return PickledSample(sample) if pickling else sample


class ArrayRef(NamedTuple):
    """Locates an array at `offset` in a byte buffer. With a torch dtype, it is a tensor."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype | torch.dtype
    interleaved: bool = False  # Whether the last three axes, CHW, are stored as HWC.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def shift(self, distance: int) -> "ArrayRef":
        return ArrayRef(self.offset + distance, self.shape, self.dtype, self.interleaved)

    def view(self, memory: np.ndarray) -> np.ndarray | torch.Tensor:
        array = self.view_bits(memory)
        if isinstance(self.dtype, torch.dtype):
            return _view_as(torch.from_numpy(array), self.dtype)
        return array

    def view_bits(self, memory: np.ndarray) -> np.ndarray:
        """Like `view`, but always an array: far faster to create and to fill than a tensor."""
        dtype = _to_raw_dtype(self.dtype)[0] if isinstance(self.dtype, torch.dtype) else self.dtype
        flat = memory[self.offset : self.offset + self.size].view(dtype)
        if not self.interleaved:
            return flat.reshape(self.shape)
        *batch, channels, height, width = self.shape
        return flat.reshape(*batch, height, width, channels).swapaxes(-1, -2).swapaxes(-2, -3)


@cache
def _to_raw_dtype(dtype: torch.dtype) -> tuple[np.dtype, torch.dtype]:
    """Return NumPy's and torch's names for `dtype`, or for one of its size if NumPy lacks it."""
    try:
        raw = to_numpy_dtype(dtype)
    except TypeError:
        raw = np.dtype(f"i{dtype.itemsize}")
    return raw, to_torch_dtype(raw)


def _view_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype is dtype else tensor.view(dtype)  # A call into torch is slow.


def _map_leaves(function: Callable[[Any], object], tree: object) -> Any:
    """Like `map_leaves`, but it also reaches the plain arrays in an image processor's result."""

    def map_array(leaf: object) -> object:
        return function(leaf) if type(leaf) in (ArrayRef, np.ndarray, torch.Tensor) else leaf

    def map_leaf(leaf: Any) -> object:
        if not transformers.is_result(leaf):
            return function(leaf)
        mapped = copy.copy(leaf)
        mapped.data = map_leaves(map_array, leaf.data)
        return mapped

    return map_leaves(map_leaf, tree)


def _list_leaves(tree: object) -> list[object]:
    leaves: list[object] = []
    _map_leaves(leaves.append, tree)
    return leaves


def count_bytes(tree: object) -> int:
    """Return the number of bytes that `put` needs for `tree`, not counting alignment."""
    if type(tree) is Jpeg:  # It counts as the image that it holds.
        return 3 * tree[1].height * tree[1].width
    if type(tree) is tuple:
        return sum(map(count_bytes, tree))
    if type(tree) is np.ndarray and not tree.dtype.hasobject:  # A shortcut for the usual leaf.
        return tree.nbytes
    leaves = (
        to_array(leaf) if isinstance(leaf, Image.Image) else leaf for leaf in _list_leaves(tree)
    )
    return sum(getattr(_as_array_or_tensor(leaf), "nbytes", 0) for leaf in leaves)


def put(
    tree: object,
    memory: np.ndarray,
    slots: Sequence[Slot],
    interleave: bool = False,
    later: list[Callable[[], None]] | None = None,
) -> Any:
    """Write the arrays in `tree` to `memory`, and return it with `ArrayRef`s for them.

    Each array takes the next slot, and those that are left over share the last. Plain PIL images
    become HWC arrays. Other leaves, and arrays that do not fit, stay in the tree. Writes that can
    wait are appended to `later`.
    """
    if type(tree) is np.ndarray and slots and not tree.dtype.hasobject:
        start, stop = slots[0]  # A shortcut for the usual tree, which counts on small images.
        if 0 < tree.nbytes <= stop - start and not start % tree.itemsize:
            np.ndarray(tree.shape, tree.dtype, memory, start)[...] = tree
            return ArrayRef(start, tree.shape, tree.dtype)
    number = -1
    start = 0
    stop = 0

    def reserve(shape: tuple[int, ...], dtype: np.dtype | torch.dtype) -> ArrayRef | None:
        nonlocal number, start, stop
        number += 1
        start, stop = slots[number] if number < len(slots) else (start, stop)
        interleaved = interleave and isinstance(dtype, torch.dtype) and len(shape) == 3
        ref = ArrayRef(start + -start % dtype.itemsize, shape, dtype, interleaved)
        if (end := ref.offset + ref.size) > stop:
            return None
        start = end
        return ref

    def put_leaf(leaf: object) -> object:
        if type(leaf) is PickledSample:
            return PickledSample(map_leaves(_copy_pixels, leaf.value))
        if isinstance(pending := defer(leaf) or leaf, Deferred):
            if (ref := reserve(*pending.describe_memory())) is None:
                return pending.evaluate()
            write = partial(pending.write, find_address(memory) + ref.offset, ref.interleaved)
            if later is not None and pending.is_light:
                later.append(write)
            else:
                write()
            return ref
        value = _as_array_or_tensor(leaf := materialize(leaf))
        if value is None:
            return leaf
        is_tensor = isinstance(value, torch.Tensor)
        if (ref := reserve(tuple(value.shape), value.dtype)) is None:
            return value.detach().clone().as_subclass(torch.Tensor) if is_tensor else leaf.copy()
        if is_tensor:
            value = _view_as(value, _to_raw_dtype(value.dtype)[1]).numpy(force=True)
        ref.view_bits(memory)[...] = value
        return ref

    return _map_leaves(put_leaf, tree)


def _copy_pixels(leaf: object) -> object:
    """A transform may keep its result, and change it for the next sample."""
    if isinstance(leaf, Deferred):
        return leaf.evaluate()
    return copy_sample(materialize(leaf)) if find_kind(leaf) else leaf


def list_array_bytes(tree: object) -> list[int]:
    """Return the size of each leaf that `put` would write."""
    arrays = map(_as_array_or_tensor, _list_leaves(tree))
    return [array.nbytes for array in arrays if array is not None]


def take(tree: object, memory: np.ndarray, base: int = 0) -> Any:
    """Replace each `ArrayRef` in `tree` by a view of `memory`, which starts at offset `base`.

    This undoes `put` and `mark_pickled`.
    """

    def take_leaf(leaf: object) -> object:
        if type(leaf) is PickledSample:
            return leaf.value
        return leaf.shift(-base).view(memory) if isinstance(leaf, ArrayRef) else leaf

    return _map_leaves(take_leaf, tree)


def _as_array_or_tensor(leaf: object) -> Any:
    """Return the leaf as a non-empty array or CPU tensor, or None if it cannot be one."""
    if isinstance(leaf, Image.Image) and leaf.mode in PLAIN_MODES.values():
        leaf = to_array(leaf)
    if isinstance(leaf, np.ndarray) and leaf.size and not leaf.dtype.hasobject:
        return leaf
    if isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided:
        return leaf if leaf.numel() else None
    return None
