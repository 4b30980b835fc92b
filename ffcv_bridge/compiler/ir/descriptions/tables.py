"""Descriptions of look-up tables that do not depend on a draw."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ffcv_bridge.compiler.ir.descriptions.base import Reading, SameShape


@dataclass(frozen=True)
class LookUpTable(SameShape):
    """Map each value by a function of only that value and its channel. The dtype may change.

    `function` maps an HWC tensor to another. It is called once, on the 256 uint8 values as mapped
    so far, which gives an exact table. A reader leaves it None to mean the transform itself.
    Other floats can be mapped only if the function is known to be `(value - mean) / deviation`.
    """

    function: Callable[[Any], Any] | None = field(default=None, compare=False, repr=False)
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] = (1.0,)


UNCHANGED = LookUpTable(mean=(0.0,))


@dataclass(frozen=True)
class ArgumentTable(SameShape):
    """Map uint8 values by a table that is the run-time arguments: 256 bytes for each channel."""

    is_exact = True


def is_table(reading: Reading) -> bool:
    return len(reading) == 1 and isinstance(reading[0], LookUpTable)
