"""Kernels that blend an image with a degenerate version: contrast, saturation, sharpness, grey.

The blend factor is `frame.values[0]`. Rounding follows the library named by `arithmetic`.
"""

from enum import IntEnum

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import (
    clip,
    f32,
    find_row,
    is_uint8,
    map_colours,
    map_values,
    round_if_uint8,
    swap_canvas,
)
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Colour, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import constant, multiply_add, pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Constant, Element, Instruction, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import allocate

_Luma = tuple[float, float, float, float, bool]
_Blend = tuple[float, float, int | np.int64]


class Arithmetic(IntEnum):
    PILLOW = 0
    TORCH_V1 = 1
    TORCH = 2  # torchvision v2, which uses fused multiply-add (FMA).
    OPENCV = 3


@inlined
def _choose_luma(arithmetic: int) -> _Luma:
    """Return the luma weights of red, green and blue, a bias, and whether to use FMA.

    Pillow's and OpenCV's fixed-point sums have at most 24 bits, and so are exact in float32.
    """
    weights = 0.2989, 0.587, 0.114, 0.0
    if arithmetic == Arithmetic.PILLOW:
        weights = 19595 / 65536, 38470 / 65536, 7471 / 65536, 0.5
    elif arithmetic == Arithmetic.OPENCV:
        weights = 9798 / 32768, 19235 / 32768, 3735 / 32768, 0.5
    red, green, blue, bias = weights
    return f32(red), f32(green), f32(blue), f32(bias), arithmetic == Arithmetic.TORCH


@inlined
def _find_grey(red: float, green: float, blue: float, element: object, luma: _Luma) -> float:
    if luma[4]:
        grey = multiply_add(blue, luma[2], multiply_add(green, luma[1], red * luma[0]))
    else:
        grey = red * luma[0] + green * luma[1] + blue * luma[2] + luma[3]
    return np.floor(grey) if is_uint8(element) else grey


@inlined
def _prepare_blend(factor: float, arithmetic: int) -> _Blend:
    return f32(factor), f32(1 - factor), arithmetic


@inlined
def _blend(value: float, degenerate: float, element: object, blend: _Blend) -> float:
    factor, rest, arithmetic = blend
    if arithmetic == Arithmetic.PILLOW:
        blended = degenerate + factor * (value - degenerate)
    elif arithmetic == Arithmetic.TORCH_V1:
        blended = value * factor + degenerate * rest
    elif arithmetic == Arithmetic.TORCH:
        blended = multiply_add(degenerate, rest, value * factor)
    else:
        blended = np.rint(multiply_add(value, factor, degenerate * rest))
    return clip(blended, element)


@inlined
def find_mean(frame: Frame, element: object, arithmetic: int, of_grey: bool) -> float:
    """The mean of all values, or of an RGB image's luma if `of_grey`."""
    length = frame.x.size * (1 if of_grey else frame.channels)
    luma = _choose_luma(arithmetic)
    source = frame.pixels, frame.stride
    columns = pointer(allocate(frame, 4 * length), np.float32)  # One sum would not vectorise.
    for i in range(length):
        columns[i] = 0
    for y in range(frame.y.size):
        row = find_row(source, y, element)
        if of_grey:
            for x in range(length):
                red, green, blue = f32(row[3 * x]), f32(row[3 * x + 1]), f32(row[3 * x + 2])
                columns[x] += _find_grey(red, green, blue, element, luma)
        else:
            for i in range(length):
                columns[i] += f32(row[i])
    total = 0.0
    for i in range(length):
        total += columns[i]
    return total / (length * frame.y.size)


@inlined
def _blend_with_mean(value: float, element: object, parameters: tuple[float, _Blend]) -> float:
    return _blend(value, parameters[0], element, parameters[1])


@kernel(touches_pixels=True, arithmetic=Constant, element=Element)
def adjust_contrast(frame: Frame, settings: KernelSettings) -> None:
    arithmetic = constant(settings.arithmetic)
    factor = frame.values[0]
    mean = find_mean(frame, settings.element, arithmetic, frame.channels == 3)
    blend = _prepare_blend(factor, arithmetic)
    if arithmetic == Arithmetic.OPENCV and factor != 0:  # albumentations truncates here.
        blend = f32(factor), f32(mean * (1 - factor)), np.int64(Arithmetic.TORCH_V1.value)
        mean = 1.0
    elif arithmetic in (Arithmetic.PILLOW, Arithmetic.OPENCV):
        mean = np.floor(mean + 0.5)
    map_values(frame, settings.element, _blend_with_mean, (f32(mean), blend))


@inlined
def _blend_with_grey(
    red: float, green: float, blue: float, element: object, parameters: tuple[_Luma, _Blend]
) -> Colour:
    grey = _find_grey(red, green, blue, element, parameters[0])
    blend = parameters[1]
    return (
        _blend(red, grey, element, blend),
        _blend(green, grey, element, blend),
        _blend(blue, grey, element, blend),
    )


@kernel(touches_pixels=True, arithmetic=Constant, element=Element)
def adjust_saturation(frame: Frame, settings: KernelSettings) -> None:
    luma = _choose_luma(constant(settings.arithmetic))
    blend = _prepare_blend(frame.values[0], constant(settings.arithmetic))
    map_colours(frame, settings.element, _blend_with_grey, (luma, blend))


@kernel(touches_pixels=True, channels=int, arithmetic=Constant, element=Element)
def make_grey(frame: Frame, settings: KernelSettings) -> None:
    """Convert an image of one or three channels to a grey image of one or three channels."""
    element = settings.element
    width = frame.x.size
    luma = _choose_luma(constant(settings.arithmetic))
    is_rgb = frame.channels == 3
    frame.channels = settings.channels
    frame.pixel_size = settings.channels * size_of(element)
    source, canvas = swap_canvas(frame)
    strip = pointer(allocate(frame, width * size_of(element)), element)
    for y in range(frame.y.size):
        row = find_row(source, y, element)
        out = find_row(canvas, y, element)
        if is_rgb:
            greys = out if settings.channels == 1 else strip
            for x in range(width):
                red, green, blue = f32(row[3 * x]), f32(row[3 * x + 1]), f32(row[3 * x + 2])
                greys[x] = _find_grey(red, green, blue, element, luma)
            row = greys
        for x in range(width if settings.channels == 3 else 0):
            out[3 * x] = out[3 * x + 1] = out[3 * x + 2] = row[x]


@kernel(touches_pixels=True, arithmetic=Constant, element=Element)
def adjust_sharpness(frame: Frame, settings: KernelSettings) -> None:
    """Blend with a 3 x 3 mean whose centre has weight 5. Border pixels are not blended."""
    if min(frame.y.size, frame.x.size) <= 2:
        return
    element = settings.element
    step = frame.channels
    height = frame.y.size
    length = frame.x.size * step
    source, canvas = swap_canvas(frame)
    columns = pointer(allocate(frame, 4 * length), np.float32)
    blend = _prepare_blend(frame.values[0], constant(settings.arithmetic))
    for y in range(height):
        row = find_row(source, y, element)
        out = find_row(canvas, y, element)
        for i in range(length):
            out[i] = row[i] if is_uint8(element) else clip(f32(row[i]), element)
        if 0 < y < height - 1:
            above, below = find_row(source, y - 1, element), find_row(source, y + 1, element)
            for i in range(length):
                columns[i] = f32(above[i]) + f32(row[i]) + f32(below[i])
            for i in range(step, length - step):
                value = f32(row[i])
                total = columns[i - step] + columns[i] + columns[i + step] + f32(4) * value
                degenerate = round_if_uint8(total * f32(1 / 13), element)
                if constant(settings.arithmetic) == Arithmetic.TORCH:
                    out[i] = clip(multiply_add(degenerate - value, blend[1], value), element)
                else:
                    out[i] = _blend(value, degenerate, element, blend)


@lowers(d.Enhance, GREY_OR_RGB)
def _lower_enhance(enhance: d.Enhance, pixels: PixelFormat, salt: int) -> list[Instruction]:
    if enhance.quality == "saturation" and pixels.channels == 1:
        return []
    kernels = {
        "contrast": adjust_contrast,
        "saturation": adjust_saturation,
        "sharpness": adjust_sharpness,
    }
    arithmetic = Arithmetic[enhance.arithmetic.upper()]
    return [kernels[enhance.quality](arithmetic=arithmetic, element=pixels.element)]


@lowers(d.Grey, GREY_OR_RGB)
def _lower_grey(grey: d.Grey, pixels: PixelFormat, salt: int) -> list[Instruction]:
    channels = grey.count_channels(pixels.channels)
    arithmetic = Arithmetic[grey.arithmetic.upper()]
    if channels == pixels.channels == 1:
        return []
    return [make_grey(channels=channels, arithmetic=arithmetic, element=pixels.element)]
