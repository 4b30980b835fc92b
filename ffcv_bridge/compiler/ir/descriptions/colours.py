"""Descriptions of changes to tone and colour: curves, look-up tables and noise."""

from collections.abc import Callable
from dataclasses import field
from typing import Literal

import torch

from ffcv_bridge.compiler.ir.descriptions.base import Arithmetic, Reading, SameShape
from ffcv_bridge.compiler.ir.expressions import Value, Values

TensorFunction = Callable[[torch.Tensor], torch.Tensor]


class Scale(SameShape):
    """`value * gain + offset` for values under `below`. A relative offset is times the mean."""

    gain: Value
    offset: Value = 0
    is_relative: bool = False
    below: Value = float("inf")


class Enhance(SameShape):
    """Adjust `quality` by `factor`: 1 changes nothing, and 0 removes the quality entirely."""

    quality: Literal["contrast", "saturation", "sharpness"]
    factor: Value
    arithmetic: Arithmetic


class BrightnessThenContrast(SameShape):
    """Scale, clip, and blend with the scaled mean luma of the input, which ignores the clipping."""

    brightness: Value
    contrast: Value


class Grey(SameShape):
    channels: int | None  # None keeps the input's number of channels.
    arithmetic: Arithmetic

    def count_channels(self, channels: int) -> int:
        return self.channels or channels


class TurnHue(SameShape):
    turns: Value
    arithmetic: Arithmetic


class ShiftHsv(SameShape):
    """Add integers to the channels of OpenCV's 8-bit HSV, where the hue's period is 180."""

    hue: Value
    saturation: Value = 0
    value: Value = 0


class Solarize(SameShape):
    """Invert the values at or above `threshold`."""

    threshold: Value = float("-inf")
    is_exact = True


class Posterize(SameShape):
    bits: Value
    is_exact = True


class AutoContrast(SameShape):
    """Stretch each channel to the full range from black to white."""


class Equalize(SameShape):
    """Flatten each channel's histogram."""

    is_exact = True


class EqualizeTiles(SameShape):
    """OpenCV's CLAHE of a uint8 image: of its grey values, or of its lightness in Lab."""

    clip_limit: Value
    rows: int
    columns: int


class Curve(SameShape):
    """Map uint8 values by a curve. `controls` has one tuple, or one for each channel.

    The controls of "power" are the exponent, of "bezier" the heights (0 to 1) of a cubic's two
    inner points, and of "bits" the number of high bits to keep.
    """

    shape: Literal["power", "bezier", "bits"]
    controls: tuple[Values, ...]

    @property
    def parameters(self) -> Values:
        return sum(self.controls, ())

    @property
    def is_exact(self) -> bool:
        return self.shape == "bits"


class HistogramCurve(SameShape):
    """Map each uint8 channel by a curve that albumentations derives from its histogram.

    "equalize" is OpenCV's, and "equalize_in_steps" resembles Pillow's. "stretch" is linear between
    the darkest and the lightest value, and "stretch_by_rank" equalises between them.
    """

    method: Literal["equalize", "equalize_in_steps", "stretch", "stretch_by_rank"]
    cutoff: float = 0  # The percentage of pixels to ignore at each end.
    is_exact = True


class MixChannels(SameShape):
    """Multiply each uint8 pixel, as (red, green, blue, 1), by a 3 x 4 matrix, and truncate."""

    matrix: tuple[Values, ...]

    @property
    def parameters(self) -> Values:
        return sum(self.matrix, ())


class PickChannels(SameShape):
    """Copy each channel of an RGB image from the channel with that number. Number 3 is `fill`."""

    red: Value
    green: Value
    blue: Value
    fill: Value = 0
    is_exact = True


class CompressAsJpeg(SameShape):
    """Save an RGB image as a 4:2:0 JPEG, with libjpeg's other defaults too, and decode it."""

    quality: Value
    is_exact = True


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


class SensorNoise(SameShape):
    """Add normal noise to the hue of a uint8 RGB image, and Poisson noise to its HSL lightness.

    Each Poisson event moves a pixel `intensity` of the way to white. Their mean number is
    `intensity` times the standard deviation of the image's lightness, on a scale from 0 to 1.
    """

    hue_deviation_degrees: Value
    intensity: Value
    has_own_draws = True


class LookUpTable(SameShape):
    """Map each value by a function of only that value and its channel. The dtype may change.

    `function` maps an HWC tensor to another. It is called once, on the 256 uint8 values as mapped
    so far, which gives an exact table. A reader leaves it None to mean the transform itself.
    Other floats can be mapped only if the function is known to be `(value - mean) / deviation`.
    """

    function: TensorFunction | None = field(default=None, compare=False, repr=False)
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] = (1.0,)


UNCHANGED = LookUpTable(mean=(0.0,))


class ArgumentTable(SameShape):
    """Map uint8 values by a table that is the run-time arguments: 256 bytes for each channel."""

    is_exact = True


def is_table(reading: Reading) -> bool:
    return len(reading) == 1 and isinstance(reading[0], LookUpTable)
