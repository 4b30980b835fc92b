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
)
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Integers, Settings
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Element, Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, STRIPS, reserve, reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import adopt


@inlined
def _scale(value: float, element: object, parameters: tuple[float, float, float]) -> float:
    gain, offset, limit = parameters
    return clip(value * gain + offset, element) if value < limit else value


@kernel(touches_pixels=True, is_relative=int, element=Element)
def scale_values(frame: Frame, settings: Settings) -> int:
    """Parameters: gain, offset (times the mean if `is_relative`), the lowest value left as is."""
    offset = frame.values[1]
    if settings.is_relative:
        offset *= find_mean(frame, settings.element, 0, False)
        if np.isnan(offset):
            return Status.OUT_OF_MEMORY
    parameters = f32(frame.values[0]), f32(offset), f32(frame.values[2])
    return map_values(frame, settings.element, _scale, parameters)


@inlined
def _solarize(value: float, element: object, threshold: float) -> float:
    return find_white(element) - value if value >= threshold else value


@kernel(touches_pixels=True, element=Element)
def solarize(frame: Frame, settings: Settings) -> int:
    """Parameters: the threshold."""
    return map_values(frame, settings.element, _solarize, f32(frame.values[0]))


@inlined
def _posterize(value: float, element: object, parameters: tuple[float, float, float]) -> float:
    per_value, step, last = parameters
    return fmin(fmax(np.floor(value * per_value), f32(0)), last) * step


@kernel(touches_pixels=True, element=Element)
def posterize(frame: Frame, settings: Settings) -> int:
    """Parameters: the number of bits to keep."""
    count = 1 << min(max(int(frame.values[0]), 0), 8)
    step = (256 if is_uint8(settings.element) else 1) / count
    parameters = f32(1 / step), f32(step), f32(count - 1)
    return map_values(frame, settings.element, _posterize, parameters)


@helper
def _stretch(frame: Frame, element: object, gains: Floats, offsets: Floats, clips: bool) -> int:
    """Apply a gain and an offset per channel, in float64. Both buffers must be a whole row long."""
    length = frame.x.size * frame.channels
    stride = frame.x.size * frame.pixel_size
    canvas = reserve_canvas(frame, frame.y.size * stride)
    if not canvas:
        return Status.OUT_OF_MEMORY
    for i in range(frame.channels, length):
        gains[i], offsets[i] = gains[i - frame.channels], offsets[i - frame.channels]
    low, high = (0.0, np.float64(find_white(element))) if clips else (-np.inf, np.inf)
    for y in range(frame.y.size):
        row = find_row(frame, y, element)
        out = pointer(canvas + y * stride, element)
        for i in range(length):
            out[i] = fmin(fmax(row[i] * gains[i] + offsets[i], low), high)
    adopt(frame, canvas, stride)
    return Status.OK


@kernel(touches_pixels=True, means=int, deviations=int)
def normalize(frame: Frame, settings: Settings) -> int:
    """Normalise a float image. `means` and `deviations` point to one float64 per channel."""
    length = frame.x.size * frame.channels
    memory = reserve(frame, STRIPS, 16 * length)
    if not memory:
        return Status.OUT_OF_MEMORY
    gains = pointer(memory, np.float64)
    offsets = pointer(memory + 8 * length, np.float64)
    for channel in range(frame.channels):
        gains[channel] = 1 / pointer(settings.deviations, np.float64)[channel]
        offsets[channel] = -pointer(settings.means, np.float64)[channel] * gains[channel]
    return _stretch(frame, f32(0), gains, offsets, False)


@kernel(touches_pixels=True, element=Element)
def autocontrast(frame: Frame, settings: Settings) -> int:
    """Stretch each channel to the full range, unless it is constant. Rounding: Pillow's."""
    element = settings.element
    channels = frame.channels
    length = frame.x.size * frame.channels
    memory = reserve(frame, STRIPS, 16 * length)
    ends = reserve(frame, BETWEEN_PASSES, 8 * length)
    if not (memory and ends):
        return Status.OUT_OF_MEMORY
    lows, highs = pointer(ends, element), pointer(ends + 4 * length, element)
    for i in range(length):
        lows[i] = highs[i] = find_row(frame, 0, element)[i]
    for y in range(frame.y.size):
        row = find_row(frame, y, element)
        for i in range(length):
            lows[i], highs[i] = fmin(lows[i], row[i]), fmax(highs[i], row[i])
    for i in range(length - 1, channels - 1, -1):
        lows[i - channels] = fmin(lows[i - channels], lows[i])
        highs[i - channels] = fmax(highs[i - channels], highs[i])
    gains = pointer(memory, np.float64)
    offsets = pointer(memory + 8 * length, np.float64)
    for channel in range(channels):
        low, high = np.float64(lows[channel]), np.float64(highs[channel])
        gains[channel] = find_white(element) / (high - low) if high > low else 1.0
        offsets[channel] = -low * gains[channel] if high > low else 0.0
    return _stretch(frame, element, gains, offsets, True)


@inlined
def _to_bin(value: float, element: object) -> np.int64:
    if is_uint8(element):
        return np.int64(value)
    # Floats outside 0..1 wrap around modulo 256, as they do in torchvision.
    return np.int64(fmin(f32(1e9), fmax(f32(-1e9), value * f32(255.999)))) & 255


@helper
def _equalize_counts(counts: Integers, total: int) -> None:
    """Convert a channel's histogram to its equalisation table, in place."""
    top = 255
    while not counts[top]:
        top -= 1
    step = (total - counts[top]) // 255
    below = step // 2
    for value in range(256):
        count = counts[value]
        counts[value] = min(below // step, 255) if step else value
        below += count


@kernel(touches_pixels=True, element=Element)
def equalize(frame: Frame, settings: Settings) -> int:
    """Flatten each channel's 256-bin histogram, as Pillow does."""
    element = settings.element
    channels = frame.channels
    width = frame.x.size
    stride = width * frame.pixel_size
    canvas = reserve_canvas(frame, frame.y.size * stride)
    memory = reserve(frame, STRIPS, 8 * 256 * channels)
    if not (canvas and memory):
        return Status.OUT_OF_MEMORY
    table = pointer(memory, np.int64)
    for i in range(256 * channels):
        table[i] = 0
    for y in range(frame.y.size):
        row = find_row(frame, y, element)
        if channels == 3:  # Alternate channels: neighbours often hit the same bin, which stalls.
            for x in range(width):
                for channel in range(3):
                    table[256 * channel + _to_bin(row[3 * x + channel], element)] += 1
        else:
            for x in range(width):
                table[_to_bin(row[x], element)] += 1
    for channel in range(channels):
        _equalize_counts(pointer(memory + 8 * 256 * channel, np.int64), frame.y.size * width)
    for y in range(frame.y.size):
        row = find_row(frame, y, element)
        out = pointer(canvas + y * stride, element)
        for channel in range(channels):
            for x in range(width):
                value = table[256 * channel + _to_bin(row[channels * x + channel], element)]
                if is_uint8(element):
                    out[channels * x + channel] = value
                else:
                    out[channels * x + channel] = f32(value) * f32(1 / 255)
    adopt(frame, canvas, stride)
    return Status.OK


@lowers(d.Scale, GREY_OR_RGB)
def _lower_scale(scale: d.Scale, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [scale_values(is_relative=scale.is_relative, element=pixels.element)]


@lowers(d.Solarize, GREY_OR_RGB)
def _lower_solarize(_: d.Solarize, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [solarize(element=pixels.element)]


@lowers(d.Posterize, GREY_OR_RGB)
def _lower_posterize(_: d.Posterize, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [posterize(element=pixels.element)]


@lowers(d.AutoContrast, GREY_OR_RGB)
def _lower_autocontrast(_: d.AutoContrast, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [autocontrast(element=pixels.element)]


@lowers(d.Equalize, GREY_OR_RGB)
def _lower_equalize(_: d.Equalize, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [equalize(element=pixels.element)]


@inlined
def _brighten_and_stretch(value: float, element: object, parameters: tuple[float, ...]) -> float:
    brightness, contrast, offset = parameters
    return clip(clip(value * brightness, element) * contrast + offset, element)


@kernel(touches_pixels=True, element=Element)
def adjust_brightness_then_contrast(frame: Frame, settings: Settings) -> int:
    """Parameters: the two factors. Rounding: one truncation, at the end."""
    brightness = frame.values[0]
    contrast = frame.values[1]
    mean = find_mean(frame, settings.element, Arithmetic.OPENCV.value, frame.channels == 3)
    if np.isnan(mean) and is_uint8(settings.element):
        return Status.OUT_OF_MEMORY
    offset = clip(f32(mean * brightness), settings.element) * (1 - contrast)
    parameters = f32(brightness), f32(contrast), f32(offset)
    return map_values(frame, settings.element, _brighten_and_stretch, parameters)


@lowers(d.BrightnessThenContrast, GREY_OR_RGB)
def _lower_brightness_then_contrast(
    _: d.BrightnessThenContrast, pixels: PixelFormat, salt: int
) -> list[Instruction]:
    return [adjust_brightness_then_contrast(element=pixels.element)]
