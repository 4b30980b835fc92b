"""Kernels that blend several versions of one rendered image, as AugMix does.

The versions lie one after another in the `MIXTURE` slot: the original, then each chain's result.
Arithmetic is in float32 and in the libraries' order, and uint8 values are truncated.
"""

import math
from enum import IntEnum

import numpy as np

from ffcv_bridge.compiler.kernels.colour.pixels import clip, f32, find_row, swap_canvas
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import draw_uniform
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import constant, copy_bytes, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Constant, Element, helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import MIXTURE, allocate, locate, reserve
from ffcv_bridge.compiler.kernels.vm.viewport import adopt

# torch keeps each Dirichlet weight below 1. That shows, as an unchanged value then truncates lower.
_BELOW_ONE = 1 - 2.0**-24


class BlendRounding(IntEnum):
    """See `BlendChains`."""

    ONCE = 0
    TWICE = 1
    EACH_CHAIN = 2


@kernel(touches_pixels=True, number=int, count=int)
def save_version(frame: Frame, settings: KernelSettings) -> None:
    """Save the image as version `number` of `count`, and continue from version 0."""
    stride = frame.x.size * frame.pixel_size
    size = frame.y.size * stride
    if settings.number == 0:
        reserve(frame, MIXTURE, settings.count * size)
    original = locate(frame, MIXTURE)
    version = original + settings.number * size
    for y in range(frame.y.size):
        copy_bytes(version + y * stride, frame.pixels + y * frame.stride, stride)
    adopt(frame, original, stride)


@helper
def _draw_log_uniform(frame: Frame) -> float:
    return math.log(1 - draw_uniform(frame, 0.0, 1.0))


@helper
def _draw_log_gamma(frame: Frame, shape: float) -> float:
    """The logarithm of a Gamma variate, which itself may underflow if `shape` is small.

    Marsaglia and Tsang's method (2000) needs a shape of at least 1. So it draws for `shape + 1`,
    and multiplies by `uniform ** (1 / shape)`.
    """
    offset = shape + 2 / 3
    while True:
        radius = math.sqrt(-2 * _draw_log_uniform(frame))
        normal = radius * math.cos(draw_uniform(frame, 0.0, math.tau))
        root = 1 + normal / math.sqrt(9 * offset)
        if root > 0:
            log_cube = 3 * math.log(root)
            limit = normal * normal / 2 + offset * (1 - root * root * root + log_cube)
            if _draw_log_uniform(frame) < limit:
                return math.log(offset) + log_cube + _draw_log_uniform(frame) / shape


@helper
def _draw_dirichlet(frame: Frame, alpha: float, weights: Floats, count: int) -> None:
    """Write `count` float64 weights, whose sum is 1, for a positive `alpha`. Two make a Beta draw.

    With a fixed quantile they are those of `FixedQuantileGenerator.dirichlet`.
    """
    largest = -math.inf
    total = 0.0
    for i in range(count):
        fixed = math.log(alpha + i * frame.quantile)
        weights[i] = fixed if frame.quantile else _draw_log_gamma(frame, alpha)
        largest = max(largest, weights[i])
    for i in range(count):
        weights[i] = math.exp(weights[i] - largest)
        total += weights[i]
    for i in range(count):
        weights[i] /= total


@helper
def _draw_weights(frame: Frame, alpha: float, weights: Floats, chains: int, rounding: int) -> float:
    """Write each chain's weight as a float64. Returns the Beta draw."""
    beta = pointer(allocate(frame, 16), np.float64)
    _draw_dirichlet(frame, alpha, beta, 2)
    _draw_dirichlet(frame, alpha, weights, chains)
    remaining = f32(1)  # The share of the result that later chains leave to earlier ones.
    for chain in range(chains - 1, -1, -1):
        if rounding == BlendRounding.ONCE:
            weights[chain] = f32(min(weights[chain], _BELOW_ONE)) * f32(min(beta[1], _BELOW_ONE))
        elif rounding == BlendRounding.EACH_CHAIN:
            share = f32(weights[chain]) * f32(beta[0])
            weights[chain] = weight = share / remaining if share < remaining else f32(1)
            remaining *= f32(1) - weight
    return f32(min(beta[0], _BELOW_ONE) if rounding == BlendRounding.ONCE else beta[0])


@kernel(touches_pixels=True, chains=int, alpha=float, rounding=Constant, element=Element)
def blend_versions(frame: Frame, settings: KernelSettings) -> None:
    """Replace the image, which must be version 0, with a random blend of all versions."""
    rounding = constant(settings.rounding)
    element = settings.element
    chains = settings.chains
    length = frame.x.size * frame.channels
    height = frame.y.size
    versions, canvas = swap_canvas(frame)
    total = pointer(allocate(frame, 4 * length), np.float32)
    weights = pointer(allocate(frame, 8 * chains), np.float64)
    beta = _draw_weights(frame, settings.alpha, weights, chains, rounding)
    is_whole = rounding == BlendRounding.EACH_CHAIN
    originals_weight = beta if rounding == BlendRounding.ONCE else f32(is_whole)
    for y in range(height):
        original = find_row(versions, y, element)
        out = find_row(canvas, y, element)
        for i in range(length):
            total[i] = originals_weight * f32(original[i])
        for chain in range(chains):
            row = find_row(versions, (chain + 1) * height + y, element)
            weight = f32(weights[chain])
            for i in range(length):
                if rounding == BlendRounding.EACH_CHAIN:
                    total[i] = np.floor(total[i] + weight * (f32(row[i]) - total[i]))
                else:
                    total[i] += weight * f32(row[i])
        for i in range(length):
            value = total[i]
            if rounding == BlendRounding.TWICE:
                start = f32(original[i])
                value = start + beta * (np.floor(clip(value, element)) - start)
            out[i] = value
