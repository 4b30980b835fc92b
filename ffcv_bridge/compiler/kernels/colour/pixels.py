"""Loops over a rendered viewport, shared by the kernels that change pixel values.

Arithmetic is in float32, which vectorises best. `element` is a zero of the image's dtype: uint8, or
float32 with 1 for white. Results go to the other canvas, so the source is never modified.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ffcv_bridge.compiler.kernels.vm.arguments import Colour, Pointer
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import helper, inlined
from ffcv_bridge.compiler.kernels.vm.scratch import reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import adopt

_Parameters = TypeVar("_Parameters")
Rows = tuple[int, int]  # The address of an image's first row, and its stride.

f32: Any = np.float32  # A bare constant would promote the arithmetic around it to float64.


@inlined
def is_uint8(element: object) -> bool:
    return size_of(element) == 1


@inlined
def find_white(element: object) -> float:
    return f32(255) if is_uint8(element) else f32(1)


@inlined
def fmin(a: float, b: float) -> float:
    """Compiles to one instruction, unlike `min`, which also handles NaN."""
    return b if b < a else a


@inlined
def fmax(a: float, b: float) -> float:
    return b if b > a else a


@inlined
def clip(value: float, element: object) -> float:
    """Clip to the range from black to white. Storing the result as uint8 truncates it."""
    return fmin(fmax(value, f32(0)), find_white(element))


@inlined
def round_if_uint8(value: float, element: object) -> float:
    """For a uint8 image, round half to even. For a float image, return `value` unchanged."""
    return np.rint(value) if is_uint8(element) else value


@helper
def swap_canvas(frame: Frame) -> tuple[Rows, Rows]:
    """Make the other canvas the frame's image. Returns the old image, and the canvas to be filled.

    Set `frame.pixel_size` first, if it changes.
    """
    source = frame.pixels, frame.stride
    stride = frame.x.size * frame.pixel_size
    adopt(frame, reserve_canvas(frame, frame.y.size * stride), stride)
    return source, (frame.pixels, stride)


@inlined
def locate_row(rows: Rows, y: int) -> int:
    return rows[0] + y * rows[1]


@inlined
def find_row(rows: Rows, y: int, element: object) -> Pointer[Any]:
    return pointer(rows[0] + y * rows[1], element)


@inlined
def map_values(
    frame: Frame, element: object, function: Callable[..., float], parameters: _Parameters
) -> None:
    """Replace each value with `function(value, element, parameters)`."""
    length = frame.x.size * frame.channels
    source, canvas = swap_canvas(frame)
    for y in range(frame.y.size):
        row = find_row(source, y, element)
        out = find_row(canvas, y, element)
        for i in range(length):
            out[i] = function(f32(row[i]), element, parameters)


@inlined
def map_colours(
    frame: Frame,
    element: object,
    function: Callable[[float, float, float, object, _Parameters], Colour],
    parameters: _Parameters,
) -> None:
    """Replace each RGB pixel with `function(red, green, blue, element, parameters)`."""
    width = frame.x.size
    source, canvas = swap_canvas(frame)
    for y in range(frame.y.size):
        row = find_row(source, y, element)
        out = find_row(canvas, y, element)
        for x in range(width):
            red, green, blue = f32(row[3 * x]), f32(row[3 * x + 1]), f32(row[3 * x + 2])
            red, green, blue = function(red, green, blue, element, parameters)
            out[3 * x], out[3 * x + 1], out[3 * x + 2] = red, green, blue
