"""Readers of albumentations' blurs and sharpening."""

from typing import Any

from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import decline, draw_within, read_integers, read_number
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import Expression
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_SIDE = 255  # Filters pad the whole image by half their side.


def _draw_side(transform: Any, largest: int = _MAX_SIDE) -> Expression:
    """One of the odd numbers in `blur_limit`, whose ends the constructor has made odd."""
    low, high = read_integers("blur_limit", transform.blur_limit, (2,), minimum=3)
    if not (low <= high <= largest and low * high % 2):
        raise decline("blur_limit", transform.blur_limit)
    return e.integer(low // 2, high // 2) * 2 + 1


def _read_blur(transform: object, given: InputSpec) -> d.Reading:
    return (d.MeanBlur(_draw_side(transform)),)


def _read_median_blur(transform: object, given: InputSpec) -> d.Reading:
    return (d.Median(_draw_side(transform, d.MAX_MEDIAN_SIDE)),)


def _read_motion_blur(transform: Any, given: InputSpec) -> d.Reading:
    side = _draw_side(transform)
    angle = draw_within(transform, "angle_range")
    radius = side // 2
    bias = e.clamp(draw_within(transform, "direction_range"), -1, 1)
    start, stop = -radius * (1 - e.maximum(bias, 0)), radius * (1 + e.minimum(bias, 0))
    shifts = [e.uniform(-1, 1) * radius / 2 for _ in "yx"] if transform.allow_shifted else []
    return (d.LineBlur(side, start, stop, e.sin(angle), e.cos(angle), *shifts),)


def _read_sharpen(transform: Any, given: InputSpec) -> d.Reading:
    # The other method subtracts in uint8, where a blur that is off by one can wrap around.
    if transform.method != "kernel":
        raise decline("method", transform.method)
    alpha = draw_within(transform, "alpha")
    centre = 1 - alpha + alpha * (8 + draw_within(transform, "lightness"))
    others = [-alpha] * 4
    return (d.Convolve((*others, centre, *others)),)


def _read_emboss(transform: object, given: InputSpec) -> d.Reading:
    alpha = draw_within(transform, "alpha")
    edge = alpha * draw_within(transform, "strength")
    corner = alpha + edge
    return (d.Convolve((-corner, -edge, 0, -edge, 1, edge, 0, edge, corner)),)


def _read_unsharp_mask(transform: Any, given: InputSpec) -> d.Reading:
    sigma = draw_within(transform, "sigma_limit")
    amount = draw_within(transform, "alpha")
    threshold = read_number("threshold", transform.threshold)
    return (d.UnsharpMask(_draw_side(transform), sigma, amount, threshold),)


READERS: dict[str, Reader] = {
    "Blur": _read_blur,
    "Emboss": _read_emboss,
    "MedianBlur": _read_median_blur,
    "MotionBlur": _read_motion_blur,
    "Sharpen": _read_sharpen,
    "UnsharpMask": _read_unsharp_mask,
}
