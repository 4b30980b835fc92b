"""Puts samples into flat memory and finds them there again, so that only their places travel."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.ir.samples import PLAIN_MODES, to_array, to_torch_dtype
from ffcv_bridge.trees import list_leaves, map_leaves


class ArrayRef(NamedTuple):
    """An array, or for one of torch's types a tensor, at `offset` in some memory."""

    offset: int
    shape: tuple[int, ...]
    dtype: Any
    interleaved: bool = False  # Whether the last three axes, CHW, lie in memory as HWC.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def shift(self, distance: int) -> "ArrayRef":
        return ArrayRef(self.offset + distance, self.shape, self.dtype, self.interleaved)

    def view(self, memory: np.ndarray) -> Any:
        array = self.view_bits(memory)
        is_tensor = isinstance(self.dtype, torch.dtype)
        return torch.from_numpy(array).view(self.dtype) if is_tensor else array

    def view_bits(self, memory: np.ndarray) -> np.ndarray:
        """The view as an array, which is far quicker to make and to fill than a tensor."""
        dtype = _find_stand_in(self.dtype)[0] if isinstance(self.dtype, torch.dtype) else self.dtype
        flat = memory[self.offset : self.offset + self.size].view(dtype)
        if not self.interleaved:
            return flat.reshape(self.shape)
        *batch, channels, height, width = self.shape
        return flat.reshape(*batch, height, width, channels).swapaxes(-1, -2).swapaxes(-2, -3)


@cache
def _find_stand_in(dtype: torch.dtype) -> tuple[np.dtype, torch.dtype]:
    """Return a type of the same size that both NumPy and torch have."""
    stand_in = np.dtype(f"i{dtype.itemsize}" if dtype.itemsize <= 8 else "c16")
    return stand_in, to_torch_dtype(stand_in)


def count_bytes(tree: Any) -> int:
    """The room that `put` needs for `tree`, alignment aside."""
    leaves = (to_array(it) if isinstance(it, Image.Image) else it for it in list_leaves(tree))
    return sum(getattr(_flatten(leaf), "nbytes", 0) for leaf in leaves)


def put(tree: Any, memory: np.ndarray, start: int, stop: int, interleave: bool = False) -> Any:
    """Copy the pixels in `tree` to `memory[start:stop]`, and return it with slots in their place.

    Plain PIL images become HWC arrays. What does not fit, or is no array, stays in the tree.
    """

    def put_leaf(leaf: Any) -> Any:
        nonlocal start
        value = _flatten(leaf)
        if value is None:
            return leaf
        is_tensor = isinstance(value, torch.Tensor)
        offset = start + -start % value.dtype.itemsize
        interleaved = interleave and is_tensor and value.ndim == 3
        ref = ArrayRef(offset, tuple(value.shape), value.dtype, interleaved)
        if offset + ref.size > stop:
            return value.detach().clone().as_subclass(torch.Tensor) if is_tensor else leaf.copy()
        if is_tensor:
            value = value.detach().view(_find_stand_in(value.dtype)[1]).numpy()
        ref.view_bits(memory)[...] = value
        start = offset + ref.size
        return ref

    return map_leaves(put_leaf, tree)


def take(tree: Any, memory: np.ndarray) -> Any:
    """Undo `put`, without copying."""
    return map_leaves(lambda leaf: leaf.view(memory) if isinstance(leaf, ArrayRef) else leaf, tree)


def _flatten(leaf: Any) -> Any:
    """Return the leaf as a non-empty array or CPU tensor, or None if it cannot be one."""
    if isinstance(leaf, Image.Image) and leaf.mode in PLAIN_MODES.values():
        leaf = to_array(leaf)
    if isinstance(leaf, np.ndarray) and leaf.size and not leaf.dtype.hasobject:
        return leaf
    if isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided:
        return leaf if leaf.numel() else None
    return None
