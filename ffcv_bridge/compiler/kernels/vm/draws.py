"""Random numbers for kernels: SplitMix64 (Steele, Lea and Flood, 2014), seeded with a key."""

import math
from typing import TypeVar

import numpy as np

from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.jit import helper

Bits = TypeVar("Bits", np.uint64, np.ndarray)

GAMMA = np.uint64(0x9E3779B97F4A7C15)


@helper
def mix(value: Bits) -> Bits:
    """A bijective hash of uint64s. Works in kernels, and on arrays in Python."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@helper
def derive(key: Bits, part: Bits | np.uint64) -> Bits:
    """Derive the subkey of `key` that `part` identifies. Both are uint64."""
    return mix(mix(key + GAMMA) ^ part)


@helper
def draw_uniform(frame: Frame, low: float, high: float) -> float:
    """Draw from [low, high)."""
    frame.random += GAMMA
    return low + (high - low) * (frame.quantile or (mix(frame.random) >> np.uint64(11)) * 2.0**-53)


@helper
def probit(quantile: float) -> float:
    """The standard normal distribution's value at a quantile between 0 and 1."""
    tails = 2 * min(quantile, 1 - quantile)
    value = math.sqrt(-2 * math.log(tails))  # An upper bound, from which Newton's method converges.
    for _ in range(5):
        beyond = math.erfc(value * math.sqrt(0.5))
        density = math.sqrt(2 / math.pi) * math.exp(-0.5 * value * value)
        value += math.log(beyond / tails) * beyond / density
    return math.copysign(value, quantile - 0.5)


@helper
def draw_up_to(frame: Frame, last: int) -> int:
    """Draw an integer from 0 to `last`, both included."""
    return min(int(draw_uniform(frame, 0.0, last + 1.0)), last)
