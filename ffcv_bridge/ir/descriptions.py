"""Descriptions: what transforms do, as plain data that all libraries share.

A *reading* is the tuple of descriptions that one transform amounts to. Pixel values are on the
image's own scale: 0 to 255 for uint8, 0 to 1 for floats. A tuple of pixel values has either one
entry or one per channel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ffcv_bridge.ir.expressions import HEIGHT, WIDTH, Expression, Value

# The library whose rounding to match. "torch" is torchvision v2.
Arithmetic = Literal["pillow", "torch_v1", "torch", "opencv"]


Size = tuple[int, int] | None  # Height and width, or None if they vary between samples.

NORMAL_STEPS = 1 << 16  # Normal noise is drawn from this many equally likely values.


class Declined(Exception):
    """A transform cannot be compiled. The message says why, and `explain()` shows it."""


class Description(ABC):
    """One effect on an image. Subclasses are frozen dataclasses.

    Output buffers are allocated from `find_size` and `count_channels`, so neither has a default.
    """

    @abstractmethod
    def find_size(self, size: Size) -> Size:
        """Return the size of the result, for an input of `size`."""

    @abstractmethod
    def count_channels(self, channels: int) -> int:
        """Return the number of channels of the result."""

    @property
    def parameters(self) -> tuple[Value, ...]:
        """The values that are computed per sample, and passed to the kernel in `frame.values`.

        By default these are the fields that are annotated as `Value`, in order.
        """
        declared = fields(self)  # type: ignore[arg-type]
        return tuple(getattr(self, each.name) for each in declared if each.type is Value)

    @property
    def copies_pixels(self) -> bool:
        """Whether every output value is an input value or a fill."""
        return False

    @property
    def is_exact(self) -> bool:
        """Whether the uint8 result is unambiguous, so the parity check allows no tolerance."""
        return self.copies_pixels


class SameShape(Description):
    """A description that changes neither the size nor the number of channels."""

    def find_size(self, size: Size) -> Size:
        return size

    def count_channels(self, channels: int) -> int:
        return channels


class Geometric(Description):
    """A description whose first two parameters are the height and the width of its result."""

    def find_size(self, size: Size) -> Size:
        height, width, *_ = self.parameters
        if isinstance(height, int) and isinstance(width, int):
            return height, width
        return size if height is HEIGHT and width is WIDTH else None

    def count_channels(self, channels: int) -> int:
        return channels


class Branching(Description):
    """Control flow: each sample goes through some of the `branches`."""

    @property
    @abstractmethod
    def branches(self) -> Sequence["Reading"]: ...

    def find_size(self, size: Size) -> Size:
        return None  # Lowering may still find the size, as it follows each branch.

    def count_channels(self, channels: int) -> int:
        counts = {count_channels(branch, channels) for branch in self.branches}
        if len(counts) > 1:
            raise Declined("only some of its draws change the number of channels")
        return counts.pop() if counts else channels


@dataclass(frozen=True)
class Choice(Branching):
    """Draw `count` of the `options` by `weights` and apply them, in listed order if `sort`.

    Each option is a reading or, when an adapter splits up a composition, a tuple of transforms.
    """

    options: tuple[tuple[Any, ...], ...]
    weights: tuple[float, ...]
    count: int = 1
    replace: bool = True
    sort: bool = False

    @property
    def branches(self) -> Sequence["Reading"]:
        return self.options if self.count else ()

    @classmethod
    def evenly(cls, options: Any, **settings: Any) -> "Choice":
        options = tuple(map(tuple, options))
        return cls(options, (1.0,) * len(options), **settings)

    @classmethod
    def gate(cls, probability: float, option: Any) -> "Choice":
        probability = min(max(float(probability), 0.0), 1.0)
        return cls((tuple(option), ()), (probability, 1 - probability))


@dataclass(frozen=True)
class When(Branching):
    condition: Value
    then: "Reading"
    otherwise: "Reading" = ()

    @property
    def branches(self) -> Sequence["Reading"]:
        return self.then, self.otherwise


@dataclass(frozen=True)
class Pick:
    """The event that a sample picks `option` in draw number `turn` of the choice with `salt`."""

    chooser: str  # The name of the transform that makes the choice.
    choice: Choice
    salt: int
    turn: int
    option: int


@dataclass(frozen=True)
class IfPicked(Branching):
    """One option of a choice that was split into steps, as only some options can be compiled."""

    pick: Pick
    reading: "Reading"

    @property
    def branches(self) -> Sequence["Reading"]:
        return self.reading, ()


@dataclass(frozen=True)
class Border:
    """How pixels outside an image are filled. The modes are those of `np.pad`."""

    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant"
    fill: tuple[float, ...] = (0,)


@dataclass(frozen=True)
class Box:
    height: Value
    width: Value
    top: Value
    left: Value
    fits: Value = True

    @property
    def parameters(self) -> tuple[Value, ...]:
        return self.height, self.width, self.top, self.left, self.fits


@dataclass(frozen=True)
class Crop(Geometric):
    """Crop to `box`. With a `border` it may extend outside, and pads. Fails unless `box.fits`."""

    box: Box
    border: Border | None = None
    copies_pixels = True

    @property
    def parameters(self) -> tuple[Value, ...]:
        return self.box.parameters


@dataclass(frozen=True)
class RandomWindow(Geometric):
    """Random crop whose area fraction is in `scale`, and whose width / height is in `ratio`."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    copies_pixels = True

    def find_size(self, size: Size) -> Size:
        return None


@dataclass(frozen=True)
class Flip(SameShape):
    vertical: bool
    copies_pixels = True


@dataclass(frozen=True)
class Resampling:
    """`plain_*` filters do not antialias. `"float"` rounds once, the others after each pass."""

    filter: Literal[
        "bilinear",
        "bicubic",
        "lanczos",
        "box",
        "hamming",
        "mks2013",
        "mks2021",
        "plain_bilinear",
        "plain_bicubic",
        "area",
        "plain_area",
        "nearest",
        "torch_nearest",
    ]
    arithmetic: Literal["pillow", "torch", "opencv", "float", "ffcv"]


@dataclass(frozen=True)
class Resize(Geometric):
    """Pillow's filters can resize a fractional `region`: its top, left, height and width."""

    height: Value
    width: Value
    resampling: Resampling
    region: tuple[Value, ...] = ()

    @property
    def parameters(self) -> tuple[Value, ...]:
        return self.height, self.width, *self.region

    @property
    def copies_pixels(self) -> bool:
        return self.resampling.filter.endswith("nearest")

    @property
    def is_exact(self) -> bool:
        return self.copies_pixels or self.resampling.arithmetic == "pillow"  # Fixed point.


@dataclass(frozen=True)
class Warp(Geometric):
    """Affine warp: output (x, y) samples the source at (ax + by + c, dx + ey + f), `matrix` = a..f.

    A pixel's centre is at its index plus 0.5. `rim` is how the image's edge blends with a constant
    fill: Pillow's is hard, OpenCV's soft, and torchvision's masked.
    """

    height: Value
    width: Value
    matrix: tuple[Value, ...]
    filter: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    rim: Literal["hard", "soft", "masked"] = "hard"
    border: Border = Border()
    rounding: Literal["pillow", "torch", "opencv"] = "pillow"  # For the nearest filter.

    @property
    def parameters(self) -> tuple[Value, ...]:
        return self.height, self.width, *self.matrix

    @property
    def copies_pixels(self) -> bool:
        return self.filter == "nearest"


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


@dataclass(frozen=True)
class GaussianBlur(SameShape):
    """Convolve with a sampled Gaussian of odd `height` and `width`, reflecting at the border."""

    sigma: Value
    height: Value
    width: Value


@dataclass(frozen=True)
class BoxBlur(SameShape):
    """Pillow's Gaussian blur, which is three box filters."""

    sigma: Value


@dataclass(frozen=True)
class Paint(SameShape):
    """Paint `count` random boxes. Each is drawn up to `tries` times, until it fits.

    A random `fill` is standard normal, or uniform over the uint8 values. It is drawn for each value
    if `is_noise`, and otherwise once for each channel of a box.
    """

    box: Box
    fill: tuple[float, ...] | Literal["normal", "uint8"]
    is_noise: bool = False
    count: Value = 1
    tries: int = 1
    copies_pixels = True


@dataclass(frozen=True)
class LookUpTable(SameShape):
    """Map each value by a function of only that value and its channel. The dtype may change.

    `function` maps an HWC tensor to another. It is called once, on the 256 uint8 values as mapped
    so far, which gives an exact table. A reader leaves it None to mean the transform itself.
    Other floats can be mapped only if the function is known to be `(value - mean) / deviation`.
    """

    function: Callable[[Any], Any] | None = field(default=None, compare=False, repr=False)
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] = (1.0,)


UNCHANGED = LookUpTable(mean=(0.0,))


@dataclass(frozen=True)
class ArgumentTable(SameShape):
    """Map uint8 values by a table that is the run-time arguments: 256 bytes for each channel."""

    is_exact = True


Reading = tuple[Description, ...]


def sometimes(probability: float, *descriptions: Description) -> Reading:
    return descriptions if probability >= 1 else (Choice.gate(probability, descriptions),)


def is_table(reading: Reading) -> bool:
    return len(reading) == 1 and isinstance(reading[0], LookUpTable)


def count_channels(reading: Reading, channels: int) -> int:
    for description in reading:
        channels = description.count_channels(channels)
    return channels


def list_effects(reading: Reading) -> Iterator[Description]:
    """Yield the descriptions, at any depth, that are not control flow."""
    for description in reading:
        if isinstance(description, Branching):
            for branch in description.branches:
                yield from list_effects(branch)
        else:
            yield description


def draws(reading: Reading) -> bool:
    """Whether the result depends on random numbers."""
    expressions, seen = [it for each in reading for it in each.parameters], set()
    while expressions:
        if isinstance(value := expressions.pop(), Expression) and value not in seen:
            seen.add(value)
            expressions += value.operands
    return any(each.operator == "uniform" for each in seen) or any(
        isinstance(each, RandomWindow | Paint | IfPicked)
        or (isinstance(each, Choice) and len(each.options) > 1)
        or (isinstance(each, Branching) and any(map(draws, each.branches)))
        for each in reading
    )
