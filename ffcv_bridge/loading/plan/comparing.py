"""Compares the results of two runs of the same code, whatever objects hold them."""

import numbers
from collections.abc import Mapping
from types import ModuleType

import numpy as np
import torch

from ffcv_bridge.compiler.ir.samples import find_kind, to_array


def are_close(first: object, second: object) -> bool:
    """Whether they are equal but for rounding. Native objects of one type count as equal."""
    pending = [(first, second)]
    visited = {}  # Holding the pairs keeps their ids apart.
    while pending:
        one, other = pair = pending.pop()
        if one is other or (id(one), id(other)) in visited:
            continue
        visited[id(one), id(other)] = pair
        parts = _list_parts(one)
        other_parts = _list_parts(other)
        if len(parts) != len(other_parts) or not _are_shallowly_close(one, other):
            return False
        pending += zip(parts, other_parts, strict=True)
    return True


def _list_parts(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if find_kind(value) or callable(value) or isinstance(value, ModuleType):
        return []
    state = object.__getstate__(value)  # Its attributes and slots.
    return [] if state is None else [state]


def _are_shallowly_close(first: object, second: object) -> bool:
    """Compare two values, but not their parts."""
    for container in (Mapping, list | tuple):
        if isinstance(first, container) and isinstance(second, container):
            return True
    if type(first).__name__ != type(second).__name__:  # Workers have copies of the user's classes.
        return False
    if isinstance(first, str | bytes):
        return first == second
    one = _to_numbers(first)
    other = _to_numbers(second)
    if one is None or other is None:
        return True
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if np.array_equal(one, other):
        return True
    return one.dtype.kind in "fc" and np.allclose(one, other, 1e-4, 1e-5, equal_nan=True)


def _to_numbers(leaf: object) -> np.ndarray | None:
    if isinstance(leaf, torch.Tensor):
        if not (leaf.is_cpu and leaf.layout == torch.strided):
            return None
        leaf = leaf.float() if leaf.dtype == torch.bfloat16 else leaf
    if find_kind(leaf) is None and not isinstance(leaf, numbers.Number | np.generic):
        return None
    array = to_array(leaf)
    return None if array.dtype.hasobject else array
