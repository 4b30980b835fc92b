"""Descriptions of crops, flips, resizes and affine warps."""

from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.compiler.ir.descriptions.base import Geometric, SameShape, Size
from ffcv_bridge.compiler.ir.expressions import Value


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
    copies_pixels = has_own_draws = True

    def find_size(self, size: Size) -> Size:
        return None


@dataclass(frozen=True)
class FittingWindow(RandomWindow):
    """A `RandomWindow` that retries without limit, and so crops the centre only if nothing fits.

    Areas that few ratios fit are then less likely, unless it `has_uniform_area`.
    """

    has_uniform_area: bool = False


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
