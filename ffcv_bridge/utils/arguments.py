"""Validates the numbers, options and indices that are passed to `Loader` and `write`."""

import numbers
import operator
from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np

# An epoch's order is listed in full before it starts, so endless samplers must be rejected.
_MAX_ENTRIES = 1 << 28
# For an iterable without a length.
_MAX_UNSIZED_PASSES = 10
_MIN_UNSIZED_LIMIT = 1 << 20
_CHUNK = 1 << 16


def check_integer(name: str, value: object, minimum: int | None = None) -> int:
    if not isinstance(value, numbers.Integral) or (minimum is not None and int(value) < minimum):
        wanted = "a whole number" + ("" if minimum is None else f" of at least {minimum}")
        raise ValueError(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def check_on_error(value: object) -> str:
    if value not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise" or "skip", not {value!r}.')
    return value


def read_indices(
    indices: Any, count: int, name: str = "indices", pool: str = "the dataset"
) -> np.ndarray:
    """Return a validated copy of sample indices. FFCV would read out of bounds for bad ones."""
    length = operator.length_hint(indices) if not isinstance(indices, Iterator) else 0
    if length > max(_MAX_ENTRIES, count):
        raise _refuse_length(name, max(_MAX_ENTRIES, count), "")
    if hasattr(indices, "__getitem__") and isinstance(indices, Sized):
        return _check_indices(np.array(indices), count, name, pool)
    limit = max(length, _MAX_UNSIZED_PASSES * count, _MIN_UNSIZED_LIMIT)
    entries = iter(indices)
    chunks = []
    while chunk := list(islice(entries, _CHUNK)):
        chunks.append(_check_indices(np.array(chunk), count, name, pool).astype(np.int64))
        if sum(map(len, chunks)) > limit:
            raise _refuse_length(name, limit, " If it does end, give it a true __len__.")
    return np.concatenate([np.zeros(0, np.int64), *chunks])


def _refuse_length(name: str, limit: int, hint: str) -> ValueError:
    return ValueError(
        f"{name} has more than the limit of {limit:,} entries, and may be endless. "
        f"Make it end after one epoch, and loop over the loader again for the next.{hint}"
    )


def _check_indices(array: np.ndarray, count: int, name: str, pool: str) -> np.ndarray:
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
