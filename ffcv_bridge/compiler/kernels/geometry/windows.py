"""A random crop that is drawn directly from the windows that fit the image, with no retries.

A window of area `a` and aspect ratio `r` has sides `sqrt(a * r)` and `sqrt(a / r)`. It fits if each
side rounds to at least one pixel and at most the image's side. Ratios are handled as logarithms.
"""

import math

from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import draw_uniform, draw_up_to
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.jit import helper, kernel
from ffcv_bridge.compiler.kernels.vm.viewport import cut_axis

_SHORTEST = 2 * math.log(0.5)  # The log of the square of the shortest side that rounds to a pixel.
_BISECTIONS = 32


@helper
def _limit_stretch(area: float, stretch: float, longest: float) -> float:
    """The largest log of one side over the other, for a window of this area.

    The settings allow `stretch`. `longest` is the log of the square of that side's limit.
    """
    return min(stretch, longest - math.log(area), math.log(area) - _SHORTEST)


@helper
def _integrate_stretch(area: float, stretch: float, longest: float) -> float:
    """An antiderivative of `_limit_stretch`, which rises, stays flat and falls with log(area)."""
    position = math.log(area)
    peak = (longest + _SHORTEST) / 2
    total = area * (position - _SHORTEST - 1)
    for bend in (min(stretch + _SHORTEST, peak), max(longest - stretch, peak)):
        if position > bend:
            total -= area * (position - bend - 1) + math.exp(bend)
    return total


@helper
def _weigh_areas(area: float, wide: tuple[float, float], tall: tuple[float, float]) -> float:
    """The cumulative weight of areas, each weighted by the range of log ratios that fit it."""
    return _integrate_stretch(area, wide[0], wide[1]) + _integrate_stretch(area, tall[0], tall[1])


@kernel(min_scale=float, max_scale=float, min_ratio=float, max_ratio=float, has_uniform_area=int)
def cut_fitting_window(frame: Frame, settings: KernelSettings) -> None:
    """Draw an area and then a ratio that fits it. If no window fits, crop the centre."""
    height, width = frame.y.size, frame.x.size
    narrowest, widest = settings.min_ratio, settings.max_ratio
    low = max(settings.min_scale * height * width, max(1.0, narrowest, 1 / widest) / 4)
    high = min(settings.max_scale * height * width, (height + 0.5) * (width + 0.5))
    high = min(high, (width + 0.5) ** 2 / narrowest, (height + 0.5) ** 2 * widest)
    if low > high:
        rows = max(round(min(width / narrowest, height)), 1)
        columns = max(round(min(height * widest, width)), 1)
        cut_axis(frame.y, (height - rows) // 2, rows)
        cut_axis(frame.x, (width - columns) // 2, columns)
        return

    wide = math.log(widest), 2 * math.log(width + 0.5)
    tall = -math.log(narrowest), 2 * math.log(height + 0.5)
    if settings.has_uniform_area or narrowest == widest:
        area = draw_uniform(frame, low, high)
    else:
        weight = draw_uniform(frame, _weigh_areas(low, wide, tall), _weigh_areas(high, wide, tall))
        for _ in range(_BISECTIONS):
            area = (low + high) / 2
            low, high = (area, high) if _weigh_areas(area, wide, tall) < weight else (low, area)
    limits = -_limit_stretch(area, tall[0], tall[1]), _limit_stretch(area, wide[0], wide[1])
    ratio = math.exp(draw_uniform(frame, limits[0], limits[1]))
    rows = min(max(round(math.sqrt(area / ratio)), 1), height)
    columns = min(max(round(math.sqrt(area * ratio)), 1), width)
    cut_axis(frame.y, draw_up_to(frame, height - rows), rows)
    cut_axis(frame.x, draw_up_to(frame, width - columns), columns)
