"""Descriptions of changes to tone and colour."""

from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.compiler.ir.descriptions.base import Arithmetic, SameShape
from ffcv_bridge.compiler.ir.expressions import Value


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
class BrightnessThenContrast(SameShape):
    """Scale, clip, and blend with the scaled mean luma of the input, which ignores the clipping."""

    brightness: Value
    contrast: Value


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


@dataclass(frozen=True)
class EqualizeTiles(SameShape):
    """OpenCV's CLAHE of a uint8 image: of its grey values, or of its lightness in Lab."""

    clip_limit: Value
    rows: int
    columns: int


@dataclass(frozen=True)
class Curve(SameShape):
    """Map uint8 values by a curve. `controls` has one tuple, or one for each channel.

    The controls of "power" are the exponent, of "bezier" the heights (0 to 1) of a cubic's two
    inner points, and of "bits" the number of high bits to keep.
    """

    shape: Literal["power", "bezier", "bits"]
    controls: tuple[tuple[Value, ...], ...]

    @property
    def parameters(self) -> tuple[Value, ...]:
        return sum(self.controls, ())

    @property
    def is_exact(self) -> bool:
        return self.shape == "bits"


@dataclass(frozen=True)
class HistogramCurve(SameShape):
    """Map each uint8 channel by a curve that albumentations derives from its histogram.

    "equalize" is OpenCV's, and "equalize_in_steps" resembles Pillow's. "stretch" is linear between
    the darkest and the lightest value, and "stretch_by_rank" equalises between them.
    """

    method: Literal["equalize", "equalize_in_steps", "stretch", "stretch_by_rank"]
    cutoff: float = 0  # The percentage of pixels to ignore at each end.
    is_exact = True


@dataclass(frozen=True)
class MixChannels(SameShape):
    """Multiply each uint8 pixel, as (red, green, blue, 1), by a 3 x 4 matrix, and truncate."""

    matrix: tuple[tuple[Value, ...], ...]

    @property
    def parameters(self) -> tuple[Value, ...]:
        return sum(self.matrix, ())


@dataclass(frozen=True)
class PickChannels(SameShape):
    """Copy each channel of an RGB image from the channel with that number. Number 3 is `fill`."""

    red: Value
    green: Value
    blue: Value
    fill: Value = 0
    is_exact = True


@dataclass(frozen=True)
class CompressAsJpeg(SameShape):
    """Save an RGB image as a 4:2:0 JPEG, with libjpeg's other defaults too, and decode it."""

    quality: Value
    is_exact = True
