"""Descriptions of crops, flips, resizes, affine warps and painted boxes."""

from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.compiler.ir.descriptions.base import Geometric, SameShape, Size
from ffcv_bridge.compiler.ir.expressions import Value, Values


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
    def parameters(self) -> Values:
        return self.height, self.width, self.top, self.left, self.fits


class Crop(Geometric):
    """Crop to `box`. With a `border` it may extend outside, and pads. Fails unless `box.fits`."""

    box: Box
    border: Border | None = None
    copies_pixels = True

    @property
    def parameters(self) -> Values:
        return self.box.parameters


class RandomWindow(Geometric):
    """Random crop whose area fraction is in `scale`, and whose width / height is in `ratio`."""

    scale: tuple[float, float]
    ratio: tuple[float, float]
    copies_pixels = has_own_draws = True

    def find_size(self, size: Size) -> Size:
        return None


class FittingWindow(RandomWindow):
    """A `RandomWindow` that retries without limit, and so crops the centre only if nothing fits.

    Areas that few ratios fit are then less likely, unless it `has_uniform_area`.
    """

    has_uniform_area: bool = False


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


class Resize(Geometric):
    """Pillow's filters can resize a fractional `region`: its top, left, height and width."""

    height: Value
    width: Value
    resampling: Resampling
    region: Values = ()

    @property
    def copies_pixels(self) -> bool:
        return self.resampling.filter.endswith("nearest")

    @property
    def is_exact(self) -> bool:
        return self.copies_pixels or self.resampling.arithmetic == "pillow"  # Fixed point.


class Warp(Geometric):
    """Affine warp: output (x, y) samples the source at (ax + by + c, dx + ey + f), `matrix` = a..f.

    A pixel's centre is at its index plus 0.5. `rim` is how the image's edge blends with a constant
    fill: Pillow's is hard, OpenCV's soft, and torchvision's masked.
    """

    height: Value
    width: Value
    matrix: Values
    filter: Literal["nearest", "bilinear", "bicubic"] = "nearest"
    rim: Literal["hard", "soft", "masked"] = "hard"
    border: Border = Border()
    rounding: Literal["pillow", "torch", "opencv"] = "pillow"  # For the nearest filter.

    @property
    def copies_pixels(self) -> bool:
        return self.filter == "nearest"


Fill = tuple[float, ...] | Literal["normal", "uint8"]


class Paint(SameShape):
    """Paint `count` random boxes. Each is drawn up to `tries` times, until it fits.

    A random `fill` is standard normal, or uniform over the uint8 values. It is drawn for each value
    if `is_noise`, and otherwise once for each channel of a box.
    """

    box: Box
    fill: Fill
    is_noise: bool = False
    count: Value = 1
    tries: int = 1
    copies_pixels = has_own_draws = True


class PaintGrid(SameShape):
    """Divide the image into `rows` and `columns` of cells, and paint a box for each cell.

    Sizes that do not divide evenly leave some cells one pixel larger, at random. A box's sides are
    `ratio` of its cell's. It lies at `offset` (y, x) from the cell's corner, or else anywhere in
    the cell. `fill` and `is_noise` are as in `Paint`.
    """

    rows: Value
    columns: Value
    ratio: Value
    offset: tuple[int, int] | None
    fill: Fill
    is_noise: bool = False
    copies_pixels = has_own_draws = True
