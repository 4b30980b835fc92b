"""A kernel that changes brightness and then contrast in one pass."""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.blend import Arithmetic, find_mean
from ffcv_bridge.compiler.kernels.colour.pixels import clip, f32, is_uint8, map_values
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Settings
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.jit import Element, Instruction, inlined, kernel


@inlined
def _adjust(value: float, element: object, parameters: tuple[float, ...]) -> float:
    brightness, contrast, offset = parameters
    return clip(clip(value * brightness, element) * contrast + offset, element)


@kernel(touches_pixels=True, element=Element)
def adjust_brightness_then_contrast(frame: Frame, settings: Settings) -> int:
    """Parameters: the two factors. Rounding: one truncation, at the end."""
    brightness, contrast = frame.values[0], frame.values[1]
    mean = find_mean(frame, settings.element, Arithmetic.OPENCV.value, frame.channels == 3)
    if np.isnan(mean) and is_uint8(settings.element):
        return Status.OUT_OF_MEMORY
    offset = clip(f32(mean * brightness), settings.element) * (1 - contrast)
    parameters = f32(brightness), f32(contrast), f32(offset)
    return map_values(frame, settings.element, _adjust, parameters)


@lowers(d.BrightnessThenContrast, GREY_OR_RGB)
def _lower(_: d.BrightnessThenContrast, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [adjust_brightness_then_contrast(element=pixels.element)]
