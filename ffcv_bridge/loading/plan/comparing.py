"""Compares the results of two probe calls, whatever their structure."""

import numbers
from collections.abc import Mapping

import numpy as np
import torch

from ffcv_bridge.compiler.ir.samples import find_kind, to_array


def are_close(first: object, second: object) -> bool:
    """Whether they are equal but for rounding. Objects that we cannot look into count as equal."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return are_close(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_close, first, second))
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
