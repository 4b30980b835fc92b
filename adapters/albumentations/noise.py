"""Readers of albumentations' noise and dropout."""

from collections.abc import Sequence
from typing import Literal

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.settings import Reader, Settings
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_HUE_DEVIATION = 10  # In degrees. The kernel follows OpenCV only for hues above -60.


def _choose_unit(settings: Settings) -> Literal["value", "pixel"]:
    return "value" if settings.per_channel else "pixel"


def _read_gauss_noise(settings: Settings, given: InputSpec) -> d.Reading:
    resolution = settings.get("noise_scale_factor", 1).number(0, 1)  # AlbumentationsX has none.
    mean = settings.mean_range.draw()
    deviation = settings.std_range.draw(low=0)
    return (d.Noise("normal", mean * 255, deviation * 255, _choose_unit(settings), resolution),)


def _read_multiplicative_noise(settings: Settings, given: InputSpec) -> d.Reading:
    low, high = settings.multiplier.range(low=0)
    if settings.elementwise:
        return (d.Noise("uniform", low, high - low, _choose_unit(settings), multiplies=True),)
    if settings.per_channel:
        return (d.Noise("uniform", low, high - low, "channel", multiplies=True),)
    return (d.Scale(e.uniform(low, high)),)


def _read_iso_noise(settings: Settings, given: InputSpec) -> d.Reading:
    if settings.color_shift.range()[1] * settings.intensity.range()[1] > _MAX_HUE_DEVIATION:
        raise settings.intensity.decline()
    intensity = settings.intensity.draw(low=0)
    return (d.SensorNoise(settings.color_shift.draw(low=0) * intensity, intensity),)


def _read_fill(settings: Settings, given: InputSpec) -> tuple[d.Fill, bool]:
    """Return the fill, and whether it is drawn for each value."""
    if settings.fill.value in ("random", "random_uniform") and not given.is_float:
        return "uint8", settings.fill.value == "random"
    return settings.fill.colour(given), False


def _read_coarse_dropout(settings: Settings, given: InputSpec) -> d.Reading:
    heights = settings.hole_height_range.range(low=0)
    widths = settings.hole_width_range.range(low=0)
    if heights[1] < 1 < widths[1]:
        raise settings.hole_width_range.decline()

    def draw_side(limits: tuple[float, float], side: Expression) -> Expression:
        if heights[1] < 1:
            return e.trunc(side * e.uniform(*limits))
        return e.integer(e.minimum(int(limits[0]), side), e.minimum(int(limits[1]), side))

    box = shapes.place_anywhere(draw_side(heights, HEIGHT), draw_side(widths, WIDTH))
    count = settings.num_holes_range.draw_integer(low=0)
    return (d.Paint(box, *_read_fill(settings, given), count),)


def _read_erasing(settings: Settings, given: InputSpec) -> d.Reading:
    (low, high), (narrowest, widest) = shapes.read_window(settings)
    # The area is limited so that the box fits at every ratio.
    limit = e.minimum(narrowest * HEIGHT * HEIGHT, WIDTH * WIDTH / widest)
    smallest, largest = HEIGHT * WIDTH * low, e.minimum(HEIGHT * WIDTH * high, limit)
    area = e.uniform(smallest, largest)
    ratio = e.uniform(narrowest, widest)
    height, width = round(e.sqrt(area / ratio)), round(e.sqrt(area * ratio))
    box = shapes.place_anywhere(height, width, fits=1 - (largest < smallest))
    return (d.Paint(box, *_read_fill(settings, given)),)


def _count_cells(settings: Settings, includes_end: bool) -> Sequence[Value]:
    """The numbers of rows and columns."""
    if settings.holes_number_xy:  # Despite its name, the library takes the first for the rows.
        return settings.holes_number_xy.integers(2, low=1)
    if settings.unit_size_range.value is None:
        return [side // e.maximum(side // 10, 2) for side in (HEIGHT, WIDTH)]
    unit = settings.unit_size_range.draw_integer(low=1, includes_end=includes_end)
    return HEIGHT // unit, WIDTH // unit


def read_grid_dropout(
    settings: Settings, given: InputSpec, includes_end: bool = False
) -> d.Reading:
    """`includes_end` says whether the end of `unit_size_range` can be drawn."""
    rows, columns = _count_cells(settings, includes_end)
    ratio = settings.ratio.number(low=0)
    x, y = settings.shift_xy.integers(2, low=0)
    offset = None if settings.random_offset else (y, x)
    return (d.PaintGrid(rows, columns, ratio, offset, *_read_fill(settings, given)),)


ANY_DTYPE_READERS: dict[str, Reader] = {
    "CoarseDropout": _read_coarse_dropout,
    "Erasing": _read_erasing,
    "GridDropout": read_grid_dropout,
}
READERS: dict[str, Reader] = ANY_DTYPE_READERS | {
    "GaussNoise": _read_gauss_noise,
    "ISONoise": _read_iso_noise,
    "MultiplicativeNoise": _read_multiplicative_noise,
}
