"""Descriptions of random noise."""

from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.compiler.ir.descriptions.base import SameShape
from ffcv_bridge.compiler.ir.expressions import Value


@dataclass(frozen=True)
class Noise(SameShape):
    """Add `offset + scale * x` to the image, or multiply by it, with a new random x `per` unit.

    x is standard normal, or uniform from 0 to 1. With a `resolution` below 1, it is drawn for an
    image whose sides are that much shorter, and enlarged bilinearly. Unless the result is clipped
    to the range from black to white, uint8 values wrap around.
    """

    distribution: Literal["normal", "uniform"]
    offset: Value
    scale: Value
    per: Literal["value", "pixel", "channel"] = "value"
    resolution: float = 1
    multiplies: bool = False
    clips: bool = True
    has_own_draws = True


@dataclass(frozen=True)
class SensorNoise(SameShape):
    """Add normal noise to the hue of a uint8 RGB image, and Poisson noise to its HSL lightness.

    Each Poisson event moves a pixel `intensity` of the way to white. Their mean number is
    `intensity` times the standard deviation of the image's lightness, on a scale from 0 to 1.
    """

    hue_deviation_degrees: Value
    intensity: Value
    has_own_draws = True
