"""Validates a transform's settings for the readers, and declines values that no kernel supports."""

import numbers
from typing import Any

from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.expressions import Expression, uniform
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_VALUE = 1 << 16


def decline(name: str, value: object) -> Declined:
    return Declined(f"there is no kernel for {name}={value!r:.60}")


def read_numbers(
    name: str, value: Any, lengths: tuple[int, ...] | None, minimum: float = -_MAX_VALUE
) -> list[float]:
    """Read a number or a list of numbers. With `lengths=None`, any length is allowed."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) in (lengths or range(1, _MAX_VALUE)) and all(
        isinstance(number, numbers.Real) and minimum <= float(number) < _MAX_VALUE
        for number in values
    ):
        return [float(number) for number in values]
    raise decline(name, value)


def read_number(name: str, value: object, minimum: float = -_MAX_VALUE) -> float:
    return read_numbers(name, value, (1,), minimum)[0]


def read_integers(
    name: str, value: object, lengths: tuple[int, ...] | None, minimum: int
) -> list[int]:
    values = read_numbers(name, value, lengths, minimum)
    if not all(number.is_integer() for number in values):
        raise decline(name, value)
    return [int(number) for number in values]


def read_integer(name: str, value: object, minimum: int) -> int:
    return read_integers(name, value, (1,), minimum)[0]


def read_range(name: str, value: object, minimum: float = -_MAX_VALUE) -> tuple[float, float]:
    low, high = read_numbers(name, value, (2,), minimum)
    if low > high:
        raise decline(name, value)
    return low, high


def read_positive_range(name: str, value: object) -> tuple[float, float]:
    return read_range(name, value, minimum=1e-9)


def draw_within(transform: object, name: str, minimum: float = -_MAX_VALUE) -> Expression:
    """Draw uniformly from the range in the transform's attribute `name`."""
    return uniform(*read_range(name, getattr(transform, name), minimum))


def read_depths(name: str, value: object) -> tuple[int, int]:
    """Read the range of an AugMix chain's length. Unless the setting is positive, it is 1 to 3."""
    depth = read_integer(name, value, minimum=-_MAX_VALUE)
    return (depth, depth) if depth > 0 else (1, 3)


def read_fill(value: object, given: InputSpec) -> tuple[float, ...]:
    """Read a fill. For uint8 it must be integers, as libraries round fractions differently."""
    if given.is_float:
        return tuple(read_numbers("fill", value, None))
    values = read_integers("fill", value, None, minimum=0)
    if max(values) > 255:
        raise decline("fill", value)
    return tuple(values)
