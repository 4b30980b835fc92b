"""Descriptions of changes to tone and colour."""

from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.ir.descriptions.base import Arithmetic, SameShape
from ffcv_bridge.ir.expressions import Value


@dataclass(frozen=True)
class Scale(SameShape):
    """`value * gain + offset` for values under `below`. A relative offset is times the mean."""

    gain: Value
    offset: Value = 0
    is_relative: bool = False
    below: Value = float("inf")


@dataclass(frozen=True)
class Enhance(SameShape):
    """Adjust `quality` by `factor`: 1 changes nothing, and 0 removes the quality entirely."""

    quality: Literal["contrast", "saturation", "sharpness"]
    factor: Value
    arithmetic: Arithmetic


@dataclass(frozen=True)
class Grey(SameShape):
    channels: int | None  # None keeps the input's number of channels.
    arithmetic: Arithmetic

    def count_channels(self, channels: int) -> int:
        return self.channels or channels


@dataclass(frozen=True)
class TurnHue(SameShape):
    turns: Value
    arithmetic: Arithmetic


@dataclass(frozen=True)
class ShiftHsv(SameShape):
    """Add integers to the channels of OpenCV's 8-bit HSV, where the hue's period is 180."""

    hue: Value
    saturation: Value = 0
    value: Value = 0


@dataclass(frozen=True)
class Solarize(SameShape):
    """Invert the values at or above `threshold`."""

    threshold: Value = float("-inf")
    is_exact = True


@dataclass(frozen=True)
class Posterize(SameShape):
    bits: Value
    is_exact = True


@dataclass(frozen=True)
class AutoContrast(SameShape):
    """Stretch each channel to the full range from black to white."""


@dataclass(frozen=True)
class Equalize(SameShape):
    """Flatten each channel's histogram."""

    is_exact = True
