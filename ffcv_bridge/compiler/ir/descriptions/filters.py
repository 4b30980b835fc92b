"""Descriptions of filters, which compute each pixel from its neighbours."""

from ffcv_bridge.compiler.ir.descriptions.base import SameShape
from ffcv_bridge.compiler.ir.expressions import Value, Values


class GaussianBlur(SameShape):
    """Convolve with a sampled Gaussian of odd `height` and `width`, reflecting at the border."""

    sigma: Value
    height: Value
    width: Value


class BoxBlur(SameShape):
    """Pillow's Gaussian blur, which is three box filters."""

    sigma: Value


class MeanBlur(SameShape):
    """The mean of a square with an odd `side`, in a uint8 image that is reflected at its border."""

    side: Value


class Convolve(SameShape):
    """Correlate a uint8 image with 3 x 3 `weights`, in rows, reflecting at the border."""

    weights: Values


class LineBlur(SameShape):
    """Average the pixels of a uint8 image along a line, reflecting at the border.

    The line is `side` evenly spaced points, each rounded to a pixel in a square of that odd side.
    From the square's centre, they lie at `shift + t * direction`, for t from `start` to `stop`.
    """

    side: Value
    start: Value
    stop: Value
    direction_y: Value
    direction_x: Value
    shift_y: Value = 0
    shift_x: Value = 0


MAX_MEDIAN_SIDE = 21  # The kernel counts in bytes, and its time grows with the square's area.


class Median(SameShape):
    """The median of a square with an odd `side`, in a uint8 image whose edges are repeated."""

    side: Value
    is_exact = True


class UnsharpMask(SameShape):
    """Add `amount` times a uint8 image's difference from its Gaussian blur, of an odd `side`.

    The change is weighted by a mask, blurred likewise, of the differences above `threshold`. A
    `sigma` of 0 stands for OpenCV's default weights.
    """

    side: Value
    sigma: Value
    amount: Value
    threshold: Value
    has_ties = True


class HardUnsharpMask(UnsharpMask):
    """The mask is not blurred, and the image's blur is OpenCV's for uint8, in fixed point."""

    threshold_channels: int  # The channels after so many have a threshold of 0.
    has_ties = False
