"""What transforms do, as plain data. Libraries that mean the same thing share a description."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Resampling:
    """An antialiasing filter, and whose arithmetic to follow. FFCV has only its one filter."""

    filter: Literal["bilinear", "bicubic", "area"]
    arithmetic: Literal["pillow", "torch", "ffcv"]


@dataclass(frozen=True)
class Resize:
    height: int
    width: int
    resampling: Resampling


@dataclass(frozen=True)
class ResizeShortSide:
    """Resize the short side to `short`, but the long one to at most `max_long`."""

    short: int | None
    max_long: int | None
    resampling: Resampling


@dataclass(frozen=True)
class RandomWindow:
    """Cut a window with a share of the area in `scale` and a width over height in `ratio`."""

    scale: tuple[float, float]
    ratio: tuple[float, float]


@dataclass(frozen=True)
class CenterSquare:
    """Cut a square whose side is `fraction` of the short side."""

    fraction: float


@dataclass(frozen=True)
class CenterCrop:
    """Cut the middle, padding a small image with black."""

    height: int
    width: int


@dataclass(frozen=True)
class RandomCrop:
    """Pad with `fill`, one level or one for each channel, then cut a uniformly placed window."""

    height: int
    width: int
    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0
    pad_if_needed: bool = False
    fill: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class RandomShift:
    """Move the image by up to `pixels` along each axis, uniformly, and pad with `fill`."""

    pixels: int
    fill: tuple[int, ...]


@dataclass(frozen=True)
class Flip:
    vertical: bool
    probability: float


@dataclass(frozen=True)
class Pointwise:
    """Each value depends only on the value before it and its channel, and nothing is drawn.

    The transform's own results for the 256 levels therefore make an exact table. It may change the
    type and the kind of the image.
    """


Description = (
    Resize
    | ResizeShortSide
    | RandomWindow
    | CenterSquare
    | CenterCrop
    | RandomCrop
    | RandomShift
    | Flip
    | Pointwise
)
