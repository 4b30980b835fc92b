"""Recognises a look-up table that is a normalisation, which is faster to compute than to look up.

Libraries round in different places, so each of their formulas is tried. One is accepted only if it
gives every entry of the table, bit for bit.
"""

from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

_VALUES = np.arange(256, dtype=np.float32)
_SCALINGS = (np.float32(1), False), (np.float32(1 / 255), False), (np.float32(255), True)
_NEIGHBOURS = np.arange(-2, 3, dtype=np.int32)  # A fitted constant is within so many ulps.


def fit_normalization(table: np.ndarray) -> dict[str, Any] | None:
    """Return the settings with which `store_normalized` gives each channel's row of float32s."""
    return _fit(table.tobytes()) if np.isfinite(table).all() else None


@lru_cache
def _fit(content: bytes) -> dict[str, Any] | None:
    table = np.frombuffer(content, np.float32).reshape(-1, 256)
    for divides_last, (scale, divides_first) in product((False, True), _SCALINGS):
        scaled = _VALUES / scale if divides_first else _VALUES * scale
        rows = [_fit_channel(scaled, row, divides_last) for row in table]
        if all(rows):
            constants = np.array([(scale, *row) for row in rows], np.float32)
            return {
                "constants": constants,
                "divides_first": divides_first,
                "divides_last": divides_last,
            }
    return None


def _fit_channel(scaled: np.ndarray, row: np.ndarray, divides: bool) -> tuple[float, ...]:
    """Return a mean and a factor or divisor that turn `scaled` into `row`, or nothing."""
    with np.errstate(all="ignore"):
        x, y = scaled.astype(float), row.astype(float)
        slope = ((x - x.mean()) * y).mean() / x.var()
        means = np.append(np.float32(0), _list_neighbours(x.mean() - y.mean() / slope))
        factors = _list_neighbours(1 / slope if divides else slope)
        centred = scaled - means[:, None, None]
        results = centred / factors[:, None] if divides else centred * factors[:, None]
    matches = np.argwhere((results.view(np.int32) == row.view(np.int32)).all(2))
    return (means[matches[0, 0]], factors[matches[0, 1]]) if len(matches) else ()


def _list_neighbours(value: float) -> np.ndarray:
    return (np.float32(value).view(np.int32) + _NEIGHBOURS).view(np.float32)
