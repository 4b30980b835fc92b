"""Kernels that blend several versions of one rendered image, as AugMix does.

The versions lie one after another in the `MIXTURE` slot: the original, then each chain's result.
Arithmetic is in float32 and in the libraries' order, and uint8 values are truncated.
"""

from enum import IntEnum

import numpy as np

from ffcv_bridge.compiler.kernels.colour.pixels import clip, f32
from ffcv_bridge.compiler.kernels.vm.arguments import Settings
from ffcv_bridge.compiler.kernels.vm.dirichlet import draw_dirichlet
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import constant, copy_bytes, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Constant, Element, helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import MIXTURE, STRIPS, locate, reserve, reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import adopt

# torch keeps each Dirichlet weight below 1. That shows, as an unchanged value then truncates lower.
_BELOW_ONE = 1 - 2.0**-24


class Rounding(IntEnum):
    """See `BlendChains`."""

    ONCE = 0
    TWICE = 1
    EACH_CHAIN = 2


@kernel(touches_pixels=True, number=int, count=int)
def save_version(frame: Frame, settings: Settings) -> int:
    """Save the image as version `number` of `count`, and continue from version 0."""
    stride = frame.x.size * frame.pixel_size
    size = frame.y.size * stride
    if settings.number == 0 and not reserve(frame, MIXTURE, settings.count * size):
        return Status.OUT_OF_MEMORY
    original = locate(frame, MIXTURE)
    version = original + settings.number * size
    for y in range(frame.y.size):
        copy_bytes(version + y * stride, frame.pixels + y * frame.stride, stride)
    adopt(frame, original, stride)
    return Status.OK


@helper
def _draw_weights(frame: Frame, alpha: float, address: int, chains: int, rounding: int) -> float:
    """Write each chain's weight as a float64, with room for two more. Returns the Beta draw."""
    weights = pointer(address, np.float64)
    beta = pointer(address + 8 * chains, np.float64)
    draw_dirichlet(frame, alpha, beta, 2)
    draw_dirichlet(frame, alpha, weights, chains)
    remaining = f32(1)  # The share of the result that later chains leave to earlier ones.
    for chain in range(chains - 1, -1, -1):
        if rounding == Rounding.ONCE:
            weights[chain] = f32(min(weights[chain], _BELOW_ONE)) * f32(min(beta[1], _BELOW_ONE))
        elif rounding == Rounding.EACH_CHAIN:
            share = f32(weights[chain]) * f32(beta[0])
            weights[chain] = weight = share / remaining if share < remaining else f32(1)
            remaining *= f32(1) - weight
    return f32(min(beta[0], _BELOW_ONE) if rounding == Rounding.ONCE else beta[0])


@kernel(touches_pixels=True, chains=int, alpha=float, rounding=Constant, element=Element)
def blend_versions(frame: Frame, settings: Settings) -> int:
    """Replace the image, which must be version 0, with a random blend of all versions."""
    rounding = constant(settings.rounding)
    element = settings.element
    chains = settings.chains
    length = frame.x.size * frame.channels
    size = frame.y.size * frame.stride
    canvas = reserve_canvas(frame, size)
    strip = reserve(frame, STRIPS, 8 * (length + chains + 2))
    if not (canvas and strip):
        return Status.OUT_OF_MEMORY
    total = pointer(strip, np.float32)
    weights = strip + 8 * length
    beta = _draw_weights(frame, settings.alpha, weights, chains, rounding)
    originals_weight = beta if rounding == Rounding.ONCE else f32(rounding != Rounding.TWICE)
    for offset in range(0, size, frame.stride):
        original = pointer(frame.pixels + offset, element)
        out = pointer(canvas + offset, element)
        for i in range(length):
            total[i] = originals_weight * f32(original[i])
        for chain in range(chains):
            row = pointer(frame.pixels + (chain + 1) * size + offset, element)
            weight = f32(pointer(weights, np.float64)[chain])
            for i in range(length):
                if rounding == Rounding.EACH_CHAIN:
                    total[i] = np.floor(total[i] + weight * (f32(row[i]) - total[i]))
                else:
                    total[i] += weight * f32(row[i])
        for i in range(length):
            value = total[i]
            if rounding == Rounding.TWICE:
                start = f32(original[i])
                value = start + beta * (np.floor(clip(value, element)) - start)
            out[i] = value
    adopt(frame, canvas, frame.stride)
    return Status.OK
