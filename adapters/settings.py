"""Reads a transform's settings, and declines those that are not plainly what a kernel expects."""

import numbers
from typing import Any

from ffcv_bridge.ir.descriptions import Declined
from ffcv_bridge.ir.spec import InputSpec

_LARGEST = 1 << 16


def decline(name: str, value: Any) -> Declined:
    return Declined(f"there is no kernel for {name}={value!r:.60}")


def read_numbers(
    name: str, value: Any, lengths: tuple[int, ...] | None, least: float = -_LARGEST
) -> list[float]:
    """Read a number or a list of them. No `lengths` allows any."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) in (lengths or range(1, _LARGEST)) and all(
        isinstance(each, numbers.Real) and least <= float(each) < _LARGEST for each in values
    ):
        return [float(each) for each in values]
    raise decline(name, value)


def read_number(name: str, value: Any, least: float = -_LARGEST) -> float:
    return read_numbers(name, value, (1,), least)[0]


def read_integers(name: str, value: Any, lengths: tuple[int, ...] | None, least: int) -> list[int]:
    values = read_numbers(name, value, lengths, least)
    if not all(each.is_integer() for each in values):
        raise decline(name, value)
    return [int(each) for each in values]


def read_integer(name: str, value: Any, least: int) -> int:
    return read_integers(name, value, (1,), least)[0]


def read_range(name: str, value: Any, least: float = -_LARGEST) -> tuple[float, float]:
    low, high = read_numbers(name, value, (2,), least)
    if low > high:
        raise decline(name, value)
    return low, high


def read_positive_range(name: str, value: Any) -> tuple[float, float]:
    return read_range(name, value, least=1e-9)


def read_fill(value: Any, given: InputSpec) -> tuple[float, ...]:
    """Libraries differ in how they make a level of a fraction, so only whole ones are taken."""
    if given.is_float:
        return tuple(read_numbers("fill", value, None))
    levels = read_integers("fill", value, None, least=0)
    if max(levels) > 255:
        raise decline("fill", value)
    return tuple(levels)
