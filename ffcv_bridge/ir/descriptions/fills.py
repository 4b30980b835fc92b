"""Descriptions of effects that overwrite parts of an image."""

from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.ir.descriptions.base import SameShape
from ffcv_bridge.ir.descriptions.geometry import Box
from ffcv_bridge.ir.expressions import Value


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
    copies_pixels = has_own_draws = True
