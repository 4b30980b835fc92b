"""Readers of albumentations' blurs and sharpening."""

from ffcv_bridge.adapters.settings import POSITIVE, Reader, Settings
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import Expression
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_SIDE = 255  # Filters pad the whole image by half their side.


def _draw_side(settings: Settings, largest: int = _MAX_SIDE) -> Expression:
    """One of the odd numbers in `blur_limit`, whose ends the constructor has made odd."""
    low, high = settings.blur_limit.integer_range(3, largest)
    if not low * high % 2:
        raise settings.blur_limit.decline()
    return e.integer(low // 2, high // 2) * 2 + 1


def read_gaussian_blur(settings: Settings, given: InputSpec) -> d.Reading:
    sigma = settings.sigma_limit.draw(POSITIVE)
    size = settings.blur_limit.draw_integer(low=0)
    size = e.where(size, size // 2, e.trunc(sigma * 3.5)) * 2 + 1
    return (d.GaussianBlur(sigma, size, size),)


def _read_motion_blur(settings: Settings, given: InputSpec) -> d.Reading:
    side = _draw_side(settings)
    angle = settings.angle_range.draw()
    radius = side // 2
    bias = e.clamp(settings.direction_range.draw(), -1, 1)
    start, stop = -radius * (1 - e.maximum(bias, 0)), radius * (1 + e.minimum(bias, 0))
    shifts = [e.uniform(-1, 1) * radius / 2 for _ in "yx"] if settings.allow_shifted else []
    return (d.LineBlur(side, start, stop, e.sin(angle), e.cos(angle), *shifts),)


def _read_sharpen(settings: Settings, given: InputSpec) -> d.Reading:
    # The other method subtracts in uint8, where a blur that is off by one can wrap around.
    settings.method.require("kernel")
    alpha = settings.alpha.draw()
    centre = 1 - alpha + alpha * (8 + settings.lightness.draw())
    others = [-alpha] * 4
    return (d.Convolve((*others, centre, *others)),)


def _read_emboss(settings: Settings, given: InputSpec) -> d.Reading:
    alpha = settings.alpha.draw()
    edge = alpha * settings.strength.draw()
    corner = alpha + edge
    return (d.Convolve((-corner, -edge, 0, -edge, 1, edge, 0, edge, corner)),)


def read_unsharp_mask(settings: Settings, given: InputSpec) -> d.Reading:
    sigma = settings.sigma_limit.draw()
    amount = settings.alpha.draw()
    return (d.UnsharpMask(_draw_side(settings), sigma, amount, settings.threshold.number()),)


READERS: dict[str, Reader] = {
    "Blur": lambda settings, given: (d.MeanBlur(_draw_side(settings)),),
    "Emboss": _read_emboss,
    "GaussianBlur": read_gaussian_blur,
    "MedianBlur": lambda settings, given: (d.Median(_draw_side(settings, d.MAX_MEDIAN_SIDE)),),
    "MotionBlur": _read_motion_blur,
    "Sharpen": _read_sharpen,
    "UnsharpMask": read_unsharp_mask,
}
