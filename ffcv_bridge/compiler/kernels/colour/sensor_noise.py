"""The kernel that imitates a camera sensor's noise, in hue and lightness."""

import math
from typing import Any

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.hue import find_extremes, find_hue_sixths, to_rgb
from ffcv_bridge.compiler.kernels.colour.noise import draw_noise, list_quantiles
from ffcv_bridge.compiler.kernels.colour.pixels import Rows, f32, find_row, fmax, fmin, swap_canvas
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Colour, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import allocate
from ffcv_bridge.utils.hashing import hash_name

_ZERO, _ONE, _WHITE = f32(0), f32(1), f32(255)


@helper
def _measure_lightness_deviation(frame: Frame, source: Rows) -> float:
    """The standard deviation of the pixels' lightness, on a scale from 0 to 1."""
    total = squares = 0
    for y in range(frame.y.size):
        row = find_row(source, y, np.uint8(0))
        for x in range(frame.x.size):
            red, green, blue = row[3 * x], row[3 * x + 1], row[3 * x + 2]
            doubled: Any = np.int64(max(red, green, blue)) + np.int64(min(red, green, blue))
            total += doubled
            squares += doubled * doubled
    count = frame.y.size * frame.x.size
    return math.sqrt(max(squares / count - (total / count) ** 2, 0.0)) / 510


@helper
def _accumulate_poisson(mean: float) -> tuple[float, ...]:
    """The probabilities of at most 0, 1, 2 and 3 events.

    More than four never matter. Four make a pixel white at an intensity of 1/4 or more. At a lower
    one, the mean is under 1/8, and fewer than one pixel in a million has five.
    """
    none = math.exp(-mean)
    one = none * (1 + mean)
    two = one + none * mean * mean / 2
    return f32(none), f32(one), f32(two), f32(two + none * mean * mean * mean / 6)


@inlined
def _disturb(red: float, green: float, blue: float, turn_sixths: float, lift: float) -> Colour:
    """Turn the hue, and move the lightness `lift` of the way to white. Keeps the saturation."""
    top, chroma = find_extremes(red, green, blue)
    sixths = find_hue_sixths(red, green, blue, top, chroma) / fmax(chroma, _ONE)
    sixths = (sixths + f32(6) if sixths < 0 else sixths) + turn_sixths
    sixths = sixths - f32(6) if sixths >= f32(6) else sixths
    before = top - chroma * f32(0.5)
    after = before + fmin(lift, _ONE) * (_WHITE - before)
    chroma *= fmin(after, _WHITE - after) / fmax(fmin(before, _WHITE - before), f32(0.5))
    red, green, blue = to_rgb(fmax(sixths, _ZERO), after + chroma * f32(0.5), chroma)
    # OpenCV does not wrap a negative hue around. It goes on lowering green, instead of adding blue.
    return red, fmax(green + chroma * fmin(sixths, _ZERO), _ZERO), blue


@kernel(touches_pixels=True, normal=int, uniform=int)
def add_sensor_noise(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the hue's deviation in degrees, and the intensity. Rounding: to nearest."""
    width = frame.x.size
    byte = np.uint8(0)
    source, canvas = swap_canvas(frame)
    normal = pointer(allocate(frame, 4 * width), np.float32)
    uniform = pointer(allocate(frame, 4 * width), np.float32)
    deviation = f32(frame.values[0] / 60)
    intensity = f32(frame.values[1])
    limits = _accumulate_poisson(_measure_lightness_deviation(frame, source) * frame.values[1])
    for y in range(frame.y.size):
        draw_noise(frame, settings.normal, normal, width)
        draw_noise(frame, settings.uniform, uniform, width)
        row = find_row(source, y, byte)
        out = find_row(canvas, y, byte)
        for x in range(width):
            events = f32(uniform[x] > limits[0]) + f32(uniform[x] > limits[1])
            events += f32(uniform[x] > limits[2]) + f32(uniform[x] > limits[3])
            red, green, blue = f32(row[3 * x]), f32(row[3 * x + 1]), f32(row[3 * x + 2])
            red, green, blue = _disturb(red, green, blue, deviation * normal[x], events * intensity)
            out[3 * x], out[3 * x + 1], out[3 * x + 2] = np.rint(red), np.rint(green), np.rint(blue)


@lowers(d.SensorNoise, channels=[3])
def _lower_sensor_noise(_: d.SensorNoise, pixels: PixelFormat, salt: int) -> list[Instruction]:
    normal = list_quantiles("normal")
    uniform = list_quantiles("uniform")
    return [add_sensor_noise(salt=hash_name(salt, "noise"), normal=normal, uniform=uniform)]
