"""Kernels that add random noise to an image, or multiply it by noise.

Each 16 random bits select an entry in a table of a distribution's quantiles, so one SplitMix64
number gives four values, and every distribution costs the same.
"""

from enum import IntEnum
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import (
    f32,
    find_row,
    find_white,
    fmax,
    fmin,
    is_uint8,
    swap_canvas,
)
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import GAMMA, mix
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Element, Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, allocate, locate, reserve
from ffcv_bridge.utils.hashing import hash_name

_STEPS = d.NORMAL_STEPS


class _Per(IntEnum):
    VALUE = 0
    PIXEL = 1
    CHANNEL = 2


@cache
def list_quantiles(distribution: str) -> np.ndarray:
    """Return equally likely float32 values of the standard "normal" or "uniform" distribution."""
    middles = torch.from_numpy((np.arange(_STEPS) + 0.5) / _STEPS)
    return (torch.special.ndtri(middles) if distribution == "normal" else middles).float().numpy()


@helper
def draw_noise(frame: Frame, quantiles: int, out: Floats, count: int) -> None:
    """Write `count` draws from a table of `quantiles` to `out`, and up to three more after them."""
    table = pointer(quantiles, np.float32)
    state = frame.random
    fixed = np.uint64(int(frame.quantile * _STEPS)) * np.uint64(0x0001_0001_0001_0001)
    is_fixed = frame.quantile != 0
    for i in range(0, count, 4):
        state += GAMMA
        bits = fixed if is_fixed else mix(state)
        for part in range(4):
            out[i + part] = table[np.uint16(bits >> np.uint64(16 * part))]
    frame.random = state


@helper
def _draw_row(frame: Frame, quantiles: int, per: int, noise: Floats, width: int) -> None:
    """Draw for each value of a row, or for each pixel or channel and then repeat the draws."""
    channels = frame.channels
    count = width * channels if per == _Per.VALUE else width if per == _Per.PIXEL else channels
    draw_noise(frame, quantiles, noise, count)
    if per == _Per.CHANNEL:
        for x in range(1, width):
            for channel in range(channels):
                noise[x * channels + channel] = noise[channel]
    elif per == _Per.PIXEL:
        for x in range(width - 1, -1, -1):
            drawn = noise[x]
            for channel in range(channels):
                noise[x * channels + channel] = drawn


@inlined
def _locate(position: int, size: int, coarse_size: int) -> tuple[int, int, float]:
    """Return the two coarse pixels that a pixel lies between, and the second one's weight."""
    exact = max((position + 0.5) * (coarse_size / size) - 0.5, 0.0)
    return int(exact), min(int(exact) + 1, coarse_size - 1), f32(exact - int(exact))


@kernel(touches_pixels=True, quantiles=int, per=int, resolution=float)
def draw_coarse_noise(frame: Frame, settings: KernelSettings) -> None:
    """Draw and enlarge noise, a float32 for each value, in the `BETWEEN_PASSES` slot."""
    height, width, channels = frame.y.size, frame.x.size, frame.channels
    rows = max(int(height * settings.resolution), 1)
    columns = max(int(width * settings.resolution), 1)
    length = width * channels
    field = reserve(frame, BETWEEN_PASSES, 4 * height * length)
    widened = allocate(frame, 4 * rows * length)
    indices = pointer(allocate(frame, 8 * length), np.int32)
    weights = pointer(allocate(frame, 4 * length), np.float32)
    for i in range(length):
        left, right, weights[i] = _locate(i // channels, width, columns)
        indices[2 * i] = left * channels + i % channels
        indices[2 * i + 1] = right * channels + i % channels
    drawn = pointer(allocate(frame, 4 * columns * channels), np.float32)
    for y in range(rows):
        _draw_row(frame, settings.quantiles, settings.per, drawn, columns)
        out = pointer(widened + 4 * y * length, np.float32)
        for i in range(length):
            first = drawn[indices[2 * i]]
            out[i] = first + weights[i] * (drawn[indices[2 * i + 1]] - first)
    for y in range(height):
        top, bottom, weight = _locate(y, height, rows)
        above = pointer(widened + 4 * top * length, np.float32)
        below = pointer(widened + 4 * bottom * length, np.float32)
        out = pointer(field + 4 * y * length, np.float32)
        for i in range(length):
            out[i] = above[i] + weight * (below[i] - above[i])


@kernel(touches_pixels=True, quantiles=int, per=int, multiplies=int, clips=int, element=Element)
def apply_noise(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the noise's offset and scale. Without `quantiles`, it has been drawn already.

    Rounding, for uint8: added noise is truncated towards zero, and so is a product.
    """
    element = settings.element
    width = frame.x.size
    is_drawn = settings.quantiles == 0
    length = width * frame.channels
    memory = locate(frame, BETWEEN_PASSES) if is_drawn else allocate(frame, 4 * length)
    source, canvas = swap_canvas(frame)
    offset = f32(frame.values[0])
    scale = f32(frame.values[1])
    multiplies = settings.multiplies != 0
    low, high = (f32(0), find_white(element)) if settings.clips else (f32(-np.inf), f32(np.inf))
    for y in range(frame.y.size):
        noise = pointer(memory + 4 * y * length * is_drawn, np.float32)
        if not is_drawn and (y == 0 or settings.per != _Per.CHANNEL):
            _draw_row(frame, settings.quantiles, settings.per, noise, width)
        row = find_row(source, y, element)
        out = find_row(canvas, y, element)
        for i in range(length):
            value = f32(row[i])
            drawn = offset + scale * noise[i]
            term = np.trunc(drawn) if is_uint8(element) else drawn
            value = fmin(fmax(value * drawn if multiplies else value + term, low), high)
            if is_uint8(element):
                out[i] = np.int32(value)  # Without clipping, this wraps around.
            else:
                out[i] = value


@lowers(d.Noise)
def _lower_noise(noise: d.Noise, pixels: PixelFormat, salt: int) -> list[Instruction]:
    drawing: dict[str, Any] = {
        "salt": hash_name(salt, "noise"),
        "quantiles": list_quantiles(noise.distribution),
        "per": _Per[noise.per.upper()],
    }
    applying = partial(
        apply_noise, multiplies=noise.multiplies, clips=noise.clips, element=pixels.element
    )
    if noise.resolution == 1:
        return [applying(**drawing)]
    return [draw_coarse_noise(**drawing, resolution=noise.resolution), applying(quantiles=0, per=0)]
