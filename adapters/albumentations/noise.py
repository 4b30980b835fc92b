"""Readers of albumentations' noise and erasing."""

from collections.abc import Sequence
from typing import Any, Literal

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import (
    decline,
    draw_within,
    read_fill,
    read_integers,
    read_number,
    read_positive_range,
    read_range,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_HUE_DEVIATION = 10  # In degrees. The kernel follows OpenCV only for hues above -60.


def _read_gauss_noise(transform: Any, given: InputSpec) -> d.Reading:
    resolution = read_number("noise_scale_factor", transform.noise_scale_factor, minimum=0)
    if resolution > 1:
        raise decline("noise_scale_factor", resolution)
    mean = draw_within(transform, "mean_range")
    deviation = draw_within(transform, "std_range", minimum=0)
    per: Literal["value", "pixel"] = "value" if transform.per_channel else "pixel"
    return (d.Noise("normal", mean * 255, deviation * 255, per, resolution),)


def _read_multiplicative_noise(transform: Any, given: InputSpec) -> d.Reading:
    low, high = read_range("multiplier", transform.multiplier, minimum=0)
    per: Literal["value", "pixel", "channel"]
    if transform.elementwise:
        per = "value" if transform.per_channel else "pixel"
    elif transform.per_channel:
        per = "channel"
    else:
        return (d.Scale(e.uniform(low, high)),)
    return (d.Noise("uniform", low, high - low, per, multiplies=True),)


def _read_iso_noise(transform: Any, given: InputSpec) -> d.Reading:
    intensities = read_range("intensity", transform.intensity, minimum=0)
    shifts = read_range("color_shift", transform.color_shift, minimum=0)
    if shifts[1] * intensities[1] > _MAX_HUE_DEVIATION:
        raise decline("intensity", transform.intensity)
    intensity = e.uniform(*intensities)
    return (d.SensorNoise(e.uniform(*shifts) * intensity, intensity),)


def read_hole_fill(transform: Any, given: InputSpec) -> tuple[d.Fill, bool]:
    """Return the fill, and whether it is drawn for each value."""
    if transform.fill in ("random", "random_uniform") and not given.is_float:
        return "uint8", transform.fill == "random"
    return read_fill(transform.fill, given), False


def _read_erasing(transform: Any, given: InputSpec) -> d.Reading:
    low, high = read_range("scale", transform.scale, minimum=0)
    narrowest, widest = read_positive_range("ratio", transform.ratio)
    # The area is limited so that the box fits at every ratio.
    limit = e.minimum(narrowest * HEIGHT * HEIGHT, WIDTH * WIDTH / widest)
    smallest, largest = HEIGHT * WIDTH * low, e.minimum(HEIGHT * WIDTH * high, limit)
    area = e.uniform(smallest, largest)
    ratio = e.uniform(narrowest, widest)
    height, width = round(e.sqrt(area / ratio)), round(e.sqrt(area * ratio))
    box = shapes.place_anywhere(height, width, fits=1 - (largest < smallest))
    return (d.Paint(box, *read_hole_fill(transform, given)),)


def _count_cells(transform: Any) -> Sequence[Value]:
    """The numbers of rows and columns."""
    if transform.holes_number_xy:  # Despite its name, the library takes the first for the rows.
        return read_integers("holes_number_xy", transform.holes_number_xy, (2,), minimum=1)
    if transform.unit_size_range is None:
        return [side // e.maximum(side // 10, 2) for side in (HEIGHT, WIDTH)]
    low, high = read_integers("unit_size_range", transform.unit_size_range, (2,), minimum=1)
    if low >= high:
        raise decline("unit_size_range", transform.unit_size_range)
    unit = e.integer(low, high - 1)
    return HEIGHT // unit, WIDTH // unit


def _read_grid_dropout(transform: Any, given: InputSpec) -> d.Reading:
    rows, columns = _count_cells(transform)
    ratio = read_number("ratio", transform.ratio, minimum=0)
    x, y = read_integers("shift_xy", transform.shift_xy, (2,), minimum=0)
    offset = None if transform.random_offset else (y, x)
    return (d.PaintGrid(rows, columns, ratio, offset, *read_hole_fill(transform, given)),)


# These readers are valid for any dtype.
ANY_DTYPE_READERS: dict[str, Reader] = {"Erasing": _read_erasing, "GridDropout": _read_grid_dropout}
READERS: dict[str, Reader] = ANY_DTYPE_READERS | {
    "GaussNoise": _read_gauss_noise,
    "ISONoise": _read_iso_noise,
    "MultiplicativeNoise": _read_multiplicative_noise,
}
