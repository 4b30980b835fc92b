"""What transforms do, as plain data. Libraries that mean the same thing share a description.

Values are on the image's own scale: 0 to 255 for uint8, 0 to 1 for floats. A tuple of them has one
entry, or one for each channel.
"""

from dataclasses import dataclass
from typing import Any, Literal

from ffcv_bridge.ir.expressions import Value

# Whose rounding to follow. "torch" is torchvision v2.
Arithmetic = Literal["pillow", "torch_v1", "torch", "opencv"]


@dataclass(frozen=True)
class Choice:
    """Draw `count` of the `options` by their `weights`, and do them, in listed order if `sort`.

    Each option is a reading or, where an adapter takes a composition apart, a tuple of transforms.
    """

    options: tuple[tuple[Any, ...], ...]
    weights: tuple[float, ...]
    count: int = 1
    replace: bool = True
    sort: bool = False

    @classmethod
    def evenly(cls, options: Any, **settings: Any) -> "Choice":
        options = tuple(map(tuple, options))
        return cls(options, (1.0,) * len(options), **settings)

    @classmethod
    def gate(cls, probability: float, option: Any) -> "Choice":
        probability = min(max(float(probability), 0.0), 1.0)
        return cls((tuple(option), ()), (probability, 1 - probability))


@dataclass(frozen=True)
class When:
    condition: Value
    then: "Reading"
    otherwise: "Reading" = ()


@dataclass(frozen=True)
class Border:
    """What lies outside an image. The modes are NumPy's."""

    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant"
    fill: tuple[float, ...] = (0,)


@dataclass(frozen=True)
class Box:
    height: Value
    width: Value
    top: Value
    left: Value
    fits: Value = True


@dataclass(frozen=True)
class Crop:
    """Cut a box. With a border it may reach outside, and so pads. One that does not fit fails."""

    box: Box
    border: Border | None = None


@dataclass(frozen=True)
class RandomWindow:
    """Cut a window with a share of the area in `scale` and a width over height in `ratio`."""

    scale: tuple[float, float]
    ratio: tuple[float, float]


@dataclass(frozen=True)
class Flip:
    vertical: bool


@dataclass(frozen=True)
class Resampling:
    """The plain filters do not antialias. `"float"` rounds once; the others after each pass."""

    filter: Literal[
        "bilinear",
        "bicubic",
        "lanczos",
        "plain_bilinear",
        "plain_bicubic",
        "area",
        "plain_area",
        "nearest",
        "torch_nearest",
    ]
    arithmetic: Literal["pillow", "torch", "opencv", "float", "ffcv"]


@dataclass(frozen=True)
class Resize:
    height: Value
    width: Value
    resampling: Resampling


@dataclass(frozen=True)
class Warp:
    """Position (x, y) shows the source at (ax + by + c, dx + ey + f), where `matrix` is a to f.

    A pixel's centre is at its index plus a half. `rim` is how the image meets a constant fill:
    Pillow's is hard, OpenCV's soft, and torchvision's masked.
    """

    height: Value
    width: Value
    matrix: tuple[Value, ...]
    filter: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    rim: Literal["hard", "soft", "masked"] = "hard"
    border: Border = Border()
    rounding: Literal["pillow", "torch", "opencv"] = "pillow"  # Of a nearest position.


@dataclass(frozen=True)
class Scale:
    """`value * gain + offset` for values under `below`. A relative offset is in means."""

    gain: Value
    offset: Value = 0
    is_relative: bool = False
    below: float = float("inf")


@dataclass(frozen=True)
class Enhance:
    """A factor of 1 changes nothing, and 0 takes all of the quality away."""

    quality: Literal["contrast", "saturation", "sharpness"]
    factor: Value
    arithmetic: Arithmetic


@dataclass(frozen=True)
class Grey:
    channels: int | None  # None keeps their number.
    arithmetic: Arithmetic


@dataclass(frozen=True)
class TurnHue:
    turns: Value
    arithmetic: Arithmetic


@dataclass(frozen=True)
class ShiftHsv:
    """Add whole numbers in OpenCV's 8-bit HSV, where a turn is 180."""

    hue: Value
    saturation: Value = 0
    value: Value = 0


@dataclass(frozen=True)
class Solarize:
    """Invert the values from `threshold` up."""

    threshold: Value = float("-inf")


@dataclass(frozen=True)
class Posterize:
    bits: Value


@dataclass(frozen=True)
class AutoContrast:
    pass


@dataclass(frozen=True)
class Equalize:
    pass


@dataclass(frozen=True)
class GaussianBlur:
    """A sampled Gaussian of an odd size, with a reflected border."""

    sigma: Value
    height: Value
    width: Value


@dataclass(frozen=True)
class BoxBlur:
    """Pillow's Gaussian blur, which is three box filters."""

    sigma: Value


@dataclass(frozen=True)
class Paint:
    """Paint `count` boxes, each with a number of `tries` to fit.

    A drawn `fill` is standard normal, or a level from 0 to 255. There is a draw for each value if
    `is_noise`, and otherwise for each channel of a box.
    """

    box: Box
    fill: tuple[float, ...] | Literal["normal", "levels"]
    is_noise: bool = False
    count: Value = 1
    tries: int = 1


@dataclass(frozen=True)
class LookUpTable:
    """Each value depends only on the value before it and its channel, and nothing is drawn.

    The transform's own results for the 256 levels therefore make an exact table. It may change the
    type and the kind of the image. Floats that came from no table can take it only if it is known
    to be `(value - mean) / deviation`.
    """

    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] = (1.0,)


UNCHANGED = LookUpTable((0.0,))

Description = (
    Choice
    | When
    | Crop
    | RandomWindow
    | Flip
    | Resize
    | Warp
    | Scale
    | Enhance
    | Grey
    | TurnHue
    | ShiftHsv
    | Solarize
    | Posterize
    | AutoContrast
    | Equalize
    | GaussianBlur
    | BoxBlur
    | Paint
    | LookUpTable
)
Reading = tuple[Description, ...]


def sometimes(probability: float, *descriptions: Description) -> Reading:
    return descriptions if probability >= 1 else (Choice.gate(probability, descriptions),)


def is_table(reading: Reading | None) -> bool:
    return reading is not None and len(reading) == 1 and isinstance(reading[0], LookUpTable)
