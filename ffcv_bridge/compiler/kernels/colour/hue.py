"""Kernels that shift the hue. There is one per library, as their HSV conversions differ widely."""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import clip, f32, fmax, fmin, is_uint8, map_colours
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, PixelFormat, implements, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Colour, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.jit import Element, Instruction, inlined, kernel

_ZERO, _ONE, _WHITE = f32(0), f32(1), f32(255)


@inlined
def find_extremes(red: float, green: float, blue: float) -> tuple[float, float]:
    """Return the largest channel value, and the chroma."""
    top = fmax(fmax(red, green), blue)
    return top, top - fmin(fmin(red, green), blue)


@inlined
def find_hue_sixths(red: float, green: float, blue: float, top: float, chroma: float) -> float:
    """The hue in sixths of a turn, from -1 to 5, times the chroma."""
    if red == top:
        return green - blue
    if green == top:
        return blue - red + f32(2) * chroma
    return red - green + f32(4) * chroma


@inlined
def _find_drops(sixths: float) -> tuple[float, float, float]:
    """Each channel's distance below the largest, in units of chroma, for a hue from 0 to 6."""
    red = fmin(fmax(f32(2) - abs(sixths - f32(3)), _ZERO), _ONE)
    green = fmin(fmax(abs(sixths - f32(2)) - _ONE, _ZERO), _ONE)
    blue = fmin(fmax(abs(sixths - f32(4)) - _ONE, _ZERO), _ONE)
    return red, green, blue


@inlined
def to_rgb(sixths: float, top: float, chroma: float) -> tuple[float, float, float]:
    red, green, blue = _find_drops(sixths)
    return top - chroma * red, top - chroma * green, top - chroma * blue


@inlined
def _to_byte(share: float) -> float:
    """`floor(share * 255)`, as if the product were not rounded."""
    nearest = np.rint(share * _WHITE)
    return nearest - _ONE if share * f32(256) - nearest < share else nearest


@inlined
def _turn_as_pillow(red: float, green: float, blue: float, element: object, turn: float) -> Colour:
    top, chroma = find_extremes(red, green, blue)
    # Hue is truncated to 8 bits, so near an integer every intermediate rounding affects the result.
    # These float32 steps round as Pillow's mix of float32 and float64 does, for every colour.
    if red == top:
        start = _ZERO
        plus, minus = blue, green
    elif green == top:
        start = f32(2)
        plus, minus = red, blue
    else:
        start = f32(4)
        plus, minus = green, red
    ratio = (top - fmax(plus, minus)) / fmax(chroma, _ONE)
    sixths = (start + _ONE) - ratio if plus <= minus else (start - _ONE) + ratio
    turns = sixths / f32(6)
    hue = _to_byte(turns + _ONE if turns < 0 else turns) + turn
    saturation = _to_byte(chroma / fmax(top, _ONE))
    hue = hue - f32(256) if hue > _WHITE else hue
    red, green, blue = to_rgb(hue * f32(6 / 255), top, top * saturation * f32(1 / 255))
    return np.rint(red), np.rint(green), np.rint(blue)


@kernel(touches_pixels=True)
def turn_hue_as_pillow(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the hue shift, as a fraction of a full turn."""
    map_colours(frame, np.uint8(0), _turn_as_pillow, f32(int(frame.values[0] * 255) % 256))


@inlined
def _drop_as_torch(top: float, chroma: float, drop: float, element: object) -> float:
    """Compute one channel. For floats outside 0..1, torchvision clips all but the largest."""
    if is_uint8(element):
        return (top - chroma * drop) * f32(255.999 / 255)
    return clip(top - chroma * drop, element) if drop > 0 else top


@inlined
def _turn_as_torch(red: float, green: float, blue: float, element: object, turn: float) -> Colour:
    top, chroma = find_extremes(red, green, blue)
    divisor = chroma if chroma > 0 else _ONE
    sixths = find_hue_sixths(red, green, blue, top, chroma) / divisor + turn
    sixths -= f32(6) * np.floor(sixths * f32(1 / 6))
    red, green, blue = _find_drops(sixths)
    return (
        _drop_as_torch(top, chroma, red, element),
        _drop_as_torch(top, chroma, green, element),
        _drop_as_torch(top, chroma, blue, element),
    )


@kernel(touches_pixels=True, element=Element)
def turn_hue_as_torch(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the hue shift, as a fraction of a full turn."""
    map_colours(frame, settings.element, _turn_as_torch, f32(6 * frame.values[0]))


@inlined
def _divide_as_opencv(number: float, peak: float, divisor: float) -> float:
    """`number * peak / divisor`, computed with a reciprocal that has 12 fractional bits."""
    reciprocal = np.rint(peak * f32(4096) / fmax(divisor, _ONE))
    return np.floor(number * reciprocal * f32(1 / 4096) + f32(0.5))


@inlined
def _shift_as_opencv(
    red: float, green: float, blue: float, element: object, shifts: tuple[float, ...]
) -> Colour:
    top, chroma = find_extremes(red, green, blue)
    hue = _divide_as_opencv(find_hue_sixths(red, green, blue, top, chroma), f32(30), chroma)
    hue = (hue + f32(180) if hue < 0 else hue) + shifts[0]
    hue = hue - f32(180) if hue >= f32(180) else hue
    saturation = _divide_as_opencv(chroma, _WHITE, top)
    saturation = fmin(fmax(saturation + shifts[1], _ZERO), _WHITE) if saturation > 0 else _ZERO
    top = fmin(fmax(top + shifts[2], _ZERO), _WHITE)
    red, green, blue = to_rgb(hue * f32(1 / 30), top, top * saturation * f32(1 / 255))
    return red + shifts[3], green + shifts[3], blue + shifts[3]


@implements(d.ShiftHsv, channels=[3])
@kernel(touches_pixels=True)
def shift_hsv_as_opencv(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: integers to add to the hue (whose period is 180), saturation and value."""
    values = frame.values
    shifts = f32(values[0] % 180), f32(values[1]), f32(values[2]), f32(1e-4)
    map_colours(frame, np.uint8(0), _shift_as_opencv, shifts)


@lowers(d.TurnHue, GREY_OR_RGB)
def _lower_turn(turn: d.TurnHue, pixels: PixelFormat, salt: int) -> list[Instruction]:
    if pixels.channels == 1:
        return []
    is_pillow = turn.arithmetic == "pillow"
    return [turn_hue_as_pillow() if is_pillow else turn_hue_as_torch(element=pixels.element)]
