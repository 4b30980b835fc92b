"""Descriptions of warps that are not affine."""

from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.compiler.ir.descriptions.base import Description, Geometric, SameShape
from ffcv_bridge.compiler.ir.descriptions.geometry import Border
from ffcv_bridge.compiler.ir.expressions import Value, Values


@dataclass(frozen=True)
class Sampling:
    """How the source is read at a position. The fields mean what they do in `Warp`."""

    filter: Literal["nearest", "bilinear", "bicubic"]
    rim: Literal["hard", "soft", "masked"]
    border: Border
    rounding: Literal["pillow", "torch", "opencv"]


class Remap(Description):
    """Each output pixel samples the source at a position that the subclass defines."""

    sampling: Sampling

    @property
    def copies_pixels(self) -> bool:
        return self.sampling.filter == "nearest"

    @property
    def has_ties(self) -> bool:
        return self.copies_pixels and self.sampling.rounding == "opencv"


class Perspective(Remap, Geometric):
    """Output (x, y) samples the source at (ax + by + c, dx + ey + f) / (gx + hy + 1).

    `matrix` is a..h. A pixel's centre is at its index for OpenCV, and otherwise 0.5 further on.
    """

    height: Value
    width: Value
    matrix: Values


class RadialDistortion(Remap, SameShape):
    """Multiply each offset from the middle by 1 + `quadratic` r^2 + `quartic` r^4.

    r is the offset's length, after each axis has been divided by its unit. An output pixel is taken
    to lie at its index plus `shift`, and a source pixel at its index.
    """

    unit_y: Value
    unit_x: Value
    quadratic: Value
    quartic: Value
    shift: Value = 0


class GridDistortion(Remap, SameShape):
    """Divide each axis into `cells`, and scale each by 1 plus its own draw from `stretch`.

    If it `normalizes`, the scaled cells together cover the image.
    """

    cells: int
    stretch: tuple[float, float]
    normalizes: bool
    has_own_draws = True


class ElasticDistortion(Remap, SameShape):
    """Displace each pixel by Gaussian-blurred noise, times an amplitude in pixels.

    The noise lies in -1..1: it is uniform, or normal and divided by its peak. The two axes have
    `planes` of noise that are separate, or blurred as one image with x's above y's, or the same.
    """

    amplitude_x: Value
    amplitude_y: Value
    sigma: float
    radius: int
    edge: Literal["edge", "reflect"]  # How the blur extends the noise.
    noise: Literal["uniform", "normal"]
    planes: Literal["separate", "stacked", "shared"]
    has_own_draws = True


class SplineDistortion(Remap, SameShape):
    """Displace each pixel by a cubic B-spline with at least 4 `rows` and `columns` of points.

    Each control point is drawn uniformly from the disc of `radius` pixels.
    """

    radius: Value
    rows: int
    columns: int
    has_own_draws = True
