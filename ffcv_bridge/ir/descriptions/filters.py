"""Descriptions of filters, which compute each pixel from its neighbours."""

from dataclasses import dataclass

from ffcv_bridge.ir.descriptions.base import SameShape
from ffcv_bridge.ir.expressions import Value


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
