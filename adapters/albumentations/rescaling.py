"""Readers of albumentations' transforms that combine several crops or resizes."""

from types import SimpleNamespace
from typing import Any

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.albumentations.geometry import AREA, read_border, resize
from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import (
    decline,
    draw_within,
    read_integer,
    read_integers,
    read_number,
    read_numbers,
    read_positive_range,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_LONG_SIDE = 1 << 23  # Longer than any image's. A power of two, so dividing by it is exact.


def _read_random_scale(transform: object, given: InputSpec) -> d.Reading:
    scale = e.variable(0)
    reading = resize(transform, e.trunc(HEIGHT * scale), e.trunc(WIDTH * scale), shrinks=scale < 1)
    return (d.Let((draw_within(transform, "scale_limit") + 1,), reading),)


def _read_downscale(transform: Any, given: InputSpec) -> d.Reading:
    scale, height, width = map(e.variable, range(3))
    down, up = (
        SimpleNamespace(interpolation=transform.interpolation_pair[name])
        for name in ("downscale", "upscale")
    )
    shrink: Any = resize(down, height, width)[0]
    resampling = d.Resampling("area", "opencv") if down.interpolation == AREA else shrink.resampling
    # OpenCV samples by the given scale, not by the ratio of the rounded sizes. That is the corner
    # of a far larger resize, of which only the corner is ever computed.
    extent = _LONG_SIDE / scale
    size = round(height * scale), round(width * scale)
    corner = d.Resize(_LONG_SIDE, _LONG_SIDE, resampling, (0, 0, extent, extent))
    there_and_back = corner, d.Crop(d.Box(*size, 0, 0)), *resize(up, height, width)
    reading = (d.When((size[0] < height) + (size[1] < width), there_and_back),)
    draw = e.uniform(*read_positive_range("scale_range", transform.scale_range))
    return (d.Let((e.minimum(draw, 1), HEIGHT, WIDTH), reading, keeps_size=True),)


def _draw_margins(transform: Any) -> list[Value]:
    """Return the pixels that CropAndPad adds at the top, right, bottom and left."""
    name = "percent" if transform.px is None else "px"

    def draw(setting: object) -> Value:
        if not isinstance(setting, tuple | list):
            return (
                read_integer(name, setting, -_LONG_SIDE)
                if name == "px"
                else read_number(name, setting)
            )
        if len(setting) != 2:
            return e.pick([draw(number) for number in read_numbers(name, setting, None)])
        if name == "percent":
            return e.uniform(*read_numbers(name, setting, (2,)))
        low, end = read_integers(name, setting, (2,), -_LONG_SIDE)
        if low >= end:
            raise decline(name, setting)
        return e.integer(low, end - 1)

    setting = getattr(transform, name)
    if isinstance(setting, tuple | list) and len(setting) != 2:
        if (
            len(setting) != 4
            or len({len(entry) == 2 for entry in setting if isinstance(entry, tuple | list)}) > 1
        ):
            raise decline(name, setting)
        margins = [draw(entry) for entry in setting]
    elif transform.sample_independently:
        margins = [draw(setting) for _ in range(4)]
    else:
        margins = [draw(setting)] * 4
    if name == "px":
        return margins
    return [
        e.trunc(margin * side) for margin, side in zip(margins, (HEIGHT, WIDTH) * 2, strict=True)
    ]


def _crop_axis(side: Expression, before: Expression, after: Expression) -> tuple[Value, Value]:
    """Return the length and the start that remain, if negative margins are cropped off."""
    first, last = e.maximum(-before, 0), e.maximum(-after, 0)
    # If nothing would remain, the library gives back `side` + 1 pixels, as evenly as it can.
    excess = e.where(first + last < side, 0, side + 1)
    regained = e.minimum(e.maximum(e.ceil(excess / 2), excess - last), first)
    first, last = first - regained, e.maximum(last - (excess - regained), 0)
    return side - first - last, first


def _read_crop_and_pad(transform: Any, given: InputSpec) -> d.Reading:
    if isinstance(transform.fill, tuple | list):  # It is a range or a set to draw from.
        raise decline("fill", transform.fill)
    top, right, bottom, left, height, width = map(e.variable, range(6))
    rows, columns = _crop_axis(HEIGHT, top, bottom), _crop_axis(WIDTH, left, right)
    padding = [e.maximum(margin, 0) for margin in (top, bottom, left, right)]
    reading = (
        d.Crop(d.Box(rows[0], columns[0], rows[1], columns[1])),
        shapes.pad(padding[0], padding[1], padding[2], padding[3], read_border(transform, given)),
        *(resize(transform, height, width) if transform.keep_size else ()),
    )
    return (d.Let((*_draw_margins(transform), HEIGHT, WIDTH), reading, bool(transform.keep_size)),)


READERS: dict[str, Reader] = {
    "CropAndPad": _read_crop_and_pad,
    "Downscale": _read_downscale,
    "RandomScale": _read_random_scale,
}
