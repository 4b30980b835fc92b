"""Kernels that recombine the channels of an RGB image."""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import clip, f32, map_colours
from ffcv_bridge.compiler.kernels.lowering import implements
from ffcv_bridge.compiler.kernels.vm.arguments import Colour, Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import multiply_add
from ffcv_bridge.compiler.kernels.vm.jit import Element, inlined, kernel

_Row = tuple[float, float, float, float]


@inlined
def _read_row(values: Floats, first: int) -> _Row:
    return (
        f32(values[first]),
        f32(values[first + 1]),
        f32(values[first + 2]),
        f32(values[first + 3]),
    )


@inlined
def _weigh(red: float, green: float, blue: float, element: object, row: _Row) -> float:
    total = multiply_add(green, row[1], multiply_add(red, row[0], row[3]))
    return clip(multiply_add(blue, row[2], total), element)


@inlined
def _mix(red: float, green: float, blue: float, element: object, rows: tuple[_Row, ...]) -> Colour:
    return (
        _weigh(red, green, blue, element, rows[0]),
        _weigh(red, green, blue, element, rows[1]),
        _weigh(red, green, blue, element, rows[2]),
    )


@implements(d.MixChannels, channels=[3])
@kernel(touches_pixels=True)
def mix_channels(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: a 3 x 4 matrix, row by row. The uint8 results are clipped and truncated."""
    rows = _read_row(frame.values, 0), _read_row(frame.values, 4), _read_row(frame.values, 8)
    map_colours(frame, np.uint8(0), _mix, rows)


@inlined
def _pick_one(red: float, green: float, blue: float, source: float, fill: float) -> float:
    lower, upper = red if source == 0 else green, blue if source == 2 else fill
    return lower if source < 2 else upper


@inlined
def _pick(red: float, green: float, blue: float, element: object, parameters: _Row) -> Colour:
    return (
        _pick_one(red, green, blue, parameters[0], parameters[3]),
        _pick_one(red, green, blue, parameters[1], parameters[3]),
        _pick_one(red, green, blue, parameters[2], parameters[3]),
    )


@implements(d.PickChannels, channels=[3])
@kernel(touches_pixels=True, element=Element)
def pick_channels(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the source of each channel, and the fill. A matrix would spread NaNs."""
    map_colours(frame, settings.element, _pick, _read_row(frame.values, 0))
