"""Draws from a symmetric Dirichlet distribution. With two weights, that is a Beta distribution."""

import math

from ffcv_bridge.compiler.kernels.vm.arguments import Floats
from ffcv_bridge.compiler.kernels.vm.draws import draw_uniform
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.jit import helper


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
def draw_dirichlet(frame: Frame, alpha: float, weights: Floats, count: int) -> None:
    """Write `count` float64 weights, whose sum is 1. `alpha` must be positive.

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
