"""Descriptions of effects that overwrite parts of an image."""

from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.compiler.ir.descriptions.base import SameShape
from ffcv_bridge.compiler.ir.descriptions.geometry import Box
from ffcv_bridge.compiler.ir.expressions import Value

Fill = tuple[float, ...] | Literal["normal", "uint8"]


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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
