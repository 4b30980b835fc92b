"""Kernels that apply a tone curve to each value. The curve may depend on image statistics."""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.blend import Arithmetic, find_mean
from ffcv_bridge.compiler.kernels.colour.pixels import (
    clip,
    f32,
    find_row,
    find_white,
    fmax,
    fmin,
    is_uint8,
    map_values,
    swap_canvas,
)
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, implements
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Element, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import allocate


@inlined
def _scale(value: float, element: object, parameters: tuple[float, float, float]) -> float:
    gain, offset, limit = parameters
    return clip(value * gain + offset, element) if value < limit else value


@implements(d.Scale, GREY_OR_RGB)
@kernel(touches_pixels=True, is_relative=int, element=Element)
def scale_values(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: gain, offset (times the mean if `is_relative`), the lowest value left as is."""
    offset = frame.values[1]
    if settings.is_relative:
        offset *= find_mean(frame, settings.element, 0, False)
    parameters = f32(frame.values[0]), f32(offset), f32(frame.values[2])
    map_values(frame, settings.element, _scale, parameters)


@inlined
def _solarize(value: float, element: object, threshold: float) -> float:
    return find_white(element) - value if value >= threshold else value


@implements(d.Solarize, GREY_OR_RGB)
@kernel(touches_pixels=True, element=Element)
def solarize(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the threshold."""
    map_values(frame, settings.element, _solarize, f32(frame.values[0]))


@inlined
def _posterize(value: float, element: object, parameters: tuple[float, float, float]) -> float:
    per_value, step, last = parameters
    return fmin(fmax(np.floor(value * per_value), f32(0)), last) * step


@implements(d.Posterize, GREY_OR_RGB)
@kernel(touches_pixels=True, element=Element)
def posterize(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the number of bits to keep."""
    count = 1 << min(max(int(frame.values[0]), 0), 8)
    step = (256 if is_uint8(settings.element) else 1) / count
    parameters = f32(1 / step), f32(step), f32(count - 1)
    map_values(frame, settings.element, _posterize, parameters)


@helper
def _stretch(frame: Frame, element: object, gains: Floats, offsets: Floats, clips: bool) -> None:
    """Apply a gain and an offset per channel, in float64. Both buffers must be a whole row long."""
    length = frame.x.size * frame.channels
    source, canvas = swap_canvas(frame)
    for i in range(frame.channels, length):
        gains[i], offsets[i] = gains[i - frame.channels], offsets[i - frame.channels]
    low, high = (0.0, np.float64(find_white(element))) if clips else (-np.inf, np.inf)
    for y in range(frame.y.size):
        row = find_row(source, y, element)
        out = find_row(canvas, y, element)
        for i in range(length):
            out[i] = fmin(fmax(row[i] * gains[i] + offsets[i], low), high)


@kernel(touches_pixels=True, means=int, deviations=int)
def normalize(frame: Frame, settings: KernelSettings) -> None:
    """Normalise a float image. `means` and `deviations` point to one float64 per channel."""
    length = frame.x.size * frame.channels
    gains = pointer(allocate(frame, 8 * length), np.float64)
    offsets = pointer(allocate(frame, 8 * length), np.float64)
    for channel in range(frame.channels):
        gains[channel] = 1 / pointer(settings.deviations, np.float64)[channel]
        offsets[channel] = -pointer(settings.means, np.float64)[channel] * gains[channel]
    _stretch(frame, f32(0), gains, offsets, False)


@implements(d.AutoContrast, GREY_OR_RGB)
@kernel(touches_pixels=True, element=Element)
def autocontrast(frame: Frame, settings: KernelSettings) -> None:
    """Stretch each channel to the full range, unless it is constant. Rounding: Pillow's."""
    element = settings.element
    channels = frame.channels
    length = frame.x.size * frame.channels
    source = frame.pixels, frame.stride
    lows = pointer(allocate(frame, 4 * length), element)
    highs = pointer(allocate(frame, 4 * length), element)
    for i in range(length):
        lows[i] = highs[i] = find_row(source, 0, element)[i]
    for y in range(frame.y.size):
        row = find_row(source, y, element)
        for i in range(length):
            lows[i], highs[i] = fmin(lows[i], row[i]), fmax(highs[i], row[i])
    for i in range(length - 1, channels - 1, -1):
        lows[i - channels] = fmin(lows[i - channels], lows[i])
        highs[i - channels] = fmax(highs[i - channels], highs[i])
    gains = pointer(allocate(frame, 8 * length), np.float64)
    offsets = pointer(allocate(frame, 8 * length), np.float64)
    for channel in range(channels):
        low, high = np.float64(lows[channel]), np.float64(highs[channel])
        gains[channel] = find_white(element) / (high - low) if high > low else 1.0
        offsets[channel] = -low * gains[channel] if high > low else 0.0
    _stretch(frame, element, gains, offsets, True)


@inlined
def _brighten_and_stretch(value: float, element: object, parameters: tuple[float, ...]) -> float:
    brightness, contrast, offset = parameters
    return clip(clip(value * brightness, element) * contrast + offset, element)


@implements(d.BrightnessThenContrast, GREY_OR_RGB)
@kernel(touches_pixels=True, element=Element)
def adjust_brightness_then_contrast(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the two factors. Rounding: one truncation, at the end."""
    brightness = frame.values[0]
    contrast = frame.values[1]
    mean = find_mean(frame, settings.element, Arithmetic.OPENCV.value, frame.channels == 3)
    offset = clip(f32(mean * brightness), settings.element) * (1 - contrast)
    parameters = f32(brightness), f32(contrast), f32(offset)
    map_values(frame, settings.element, _brighten_and_stretch, parameters)
