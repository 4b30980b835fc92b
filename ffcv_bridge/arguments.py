"""Checks the plain arguments of `Loader` and `write`."""

import numbers
from typing import Any

import numpy as np


def check_integer(name: str, value: Any, least: int | None = None) -> int:
    if not isinstance(value, numbers.Integral) or (least is not None and int(value) < least):
        wanted = "a whole number" + ("" if least is None else f" of at least {least}")
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def check_on_error(value: Any) -> str:
    if value not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise" or "skip", not {value!r}.')
    return value


def read_indices(
    indices: Any, count: int, name: str = "indices", pool: str = "the dataset"
) -> np.ndarray:
    """Return sample numbers as an array of our own. FFCV would read out of bounds for bad ones."""
    array = np.array(indices if hasattr(indices, "__getitem__") else list(indices))
    if not array.size:
        return np.zeros(0, np.int64)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        hint = " For a mask, pass np.flatnonzero(mask)." if array.dtype == bool else ""
        raise ValueError(
            f"{name} must be a flat sequence of whole numbers, "
            f"not {array.dtype} of shape {array.shape}.{hint}"
        )
    outside = array[(array < 0) | (array >= count)]
    if len(outside):
        raise ValueError(
            f"{name} holds {outside[0]}, which is out of range: {pool} has {count} samples. "
            f"Use indices from 0 to {count - 1}."
        )
    return array
