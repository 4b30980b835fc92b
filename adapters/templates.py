"""What the readers of single library calls return: a reading, and the numbers for this call."""

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.expressions import argument

INTEGERS = (int, np.integer)
REALS = (int, float, np.integer, np.floating)
ARGUMENTS = tuple(argument(number) for number in range(10))
_PACKERS = [struct.Struct(f"{count}d").pack for count in range(len(ARGUMENTS) + 1)]
_MAX_VALUE = 1 << 14
_MAX_REACH = 1 << 15  # Of a warp's positions. Beyond it, libraries leave fixed-point arithmetic.


@dataclass(frozen=True, eq=False)
class Template:
    """A reading whose numbers are run-time arguments, so that one program serves many calls."""

    reading: d.Reading
    kind: str = ""  # Calls of one function and one kind share a parity check.
    is_cheap: bool = False  # The library does it in less time than copying its pixels takes.
    reads_part: bool = False  # The library may read only a small part of its input.
    keeps_info: bool = True  # For PIL images.


class BoundCall(NamedTuple):
    template: Template
    arguments: bytes = b""
    size: d.Size = None  # The result's height and width, if they differ from the input's.


COPY = BoundCall(Template((), is_cheap=True))
MIRROR = BoundCall(Template((d.Flip(False),), "horizontal", is_cheap=True))
FLIP = BoundCall(Template((d.Flip(True),), "vertical", is_cheap=True))


def bind(template: Template, *numbers: object, size: d.Size = None) -> BoundCall:
    return BoundCall(template, _PACKERS[len(numbers)](*numbers), size)


def are_numbers(values: Any, count: int, types: Any = REALS) -> bool:
    """Whether `values` is a sequence of `count` numbers of moderate size."""
    if type(values) not in (tuple, list) or len(values) != count:
        return False
    for value in values:  # noqa: SIM110 (A generator would take twice as long.)
        if not (isinstance(value, types) and -_MAX_VALUE < value < _MAX_VALUE):
            return False
    return True


def crop(
    height: int,
    width: int,
    top: int,
    left: int,
    border: d.Border | None = None,
    keeps_info: bool = True,
) -> BoundCall:
    """Without a `border`, the box must lie inside the image."""
    return bind(_make_crop(border, keeps_info), height, width, top, left, size=(height, width))


def pad(
    size: tuple[int, int], sides: Any, border: d.Border, keeps_info: bool = True
) -> BoundCall | None:
    """Pad an image of `size` at its left, top, right and bottom."""
    if not are_numbers(sides, 4, INTEGERS) or min(sides) < 0:
        return None
    left, top, right, bottom = map(int, sides)
    height, width = size
    if border.mode != "constant" and (max(top, bottom) >= height or max(left, right) >= width):
        return None  # Libraries differ in how they repeat a small image, or they refuse it.
    return crop(top + height + bottom, left + width + right, -top, -left, border, keeps_info)


@lru_cache(maxsize=64)
def _make_crop(border: d.Border | None, keeps_info: bool) -> Template:
    reading = (d.Crop(d.Box(*ARGUMENTS[:4]), border),)
    return Template(reading, border.mode if border else "", is_cheap=True, keeps_info=keeps_info)


def warp(size: tuple[int, int], matrix: Any, sampling: d.Sampling) -> BoundCall | None:
    """`matrix` has the six numbers of a `Warp`, or the eight of a `Perspective`."""
    if len(matrix) not in (6, 8) or not are_numbers(matrix, len(matrix)):
        return None
    xx, xy, x, yx, yy, y = map(abs, matrix[:6])
    if max(xx, xy, yx, yy) * sum(size) + max(x, y) >= _MAX_REACH:
        return None
    if len(matrix) == 8:
        height, width = size
        depths = (matrix[6] * x + matrix[7] * y + 1 for x in (0, width) for y in (0, height))
        if min(depths) < 0.01:  # The horizon is in the picture.
            return None
    return bind(_make_warp(sampling, len(matrix)), *size, *matrix, size=size)


@lru_cache(maxsize=64)
def _make_warp(sampling: d.Sampling, count: int) -> Template:
    height, width, *matrix = ARGUMENTS[: 2 + count]
    kind = f"{count} {sampling.filter} {sampling.rim} {sampling.border.mode}"
    if count == 8:
        perspective = d.Perspective(sampling, height, width, tuple(matrix))
        return Template((perspective,), kind, reads_part=True)
    affine = d.Warp(height, width, tuple(matrix), **vars(sampling))
    is_cheap = (sampling.filter, sampling.rounding) == ("nearest", "pillow")
    return Template((affine,), kind, is_cheap, reads_part=True)
