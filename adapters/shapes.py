"""Geometry that several libraries share, as descriptions."""

from typing import Any

from ffcv_bridge.adapters import descriptions as d
from ffcv_bridge.adapters import formulas as f
from ffcv_bridge.adapters.formulas import HEIGHT, WIDTH, Formula, Value

Pair = tuple[Value, Value]  # x, then y.
MIDDLE = WIDTH / 2, HEIGHT / 2


def pad(top: Value, bottom: Value, left: Value, right: Value, border: d.Border) -> d.Crop:
    return d.Crop(d.Box(HEIGHT + top + bottom, WIDTH + left + right, -top, -left), border)


def place_in_middle(height: Value, width: Value) -> d.Box:
    return d.Box(height, width, (HEIGHT - height) // 2, (WIDTH - width) // 2)


def place_anywhere(height: Value, width: Value, fits: Value = True) -> d.Box:
    return d.Box(height, width, f.integer(0, HEIGHT - height), f.integer(0, WIDTH - width), fits)


def crop_or_pad_center(height: int, width: int, border: d.Border) -> d.Crop:
    """torchvision's way: a small image is padded, with the odd pixel last."""

    def center(spare: Formula) -> Formula:
        return f.where(spare < 0, f.trunc(spare / 2), round(spare / 2))

    return d.Crop(d.Box(height, width, center(HEIGHT - height), center(WIDTH - width)), border)


def draw_erased_box(scale: tuple[float, float], ratio: tuple[float, float]) -> d.Box:
    """The box of random erasing, whose `ratio` is height over width."""
    area, aspect = f.uniform(*scale) * HEIGHT * WIDTH, f.log_uniform(*ratio)
    height, width = round(f.sqrt(area * aspect)), round(f.sqrt(area / aspect))
    return place_anywhere(height, width, (height < HEIGHT) * (width < WIDTH))


def warp(
    inverse: tuple[Value, Value, Value, Value] = (1, 0, 0, 1),
    center: Pair = MIDDLE,
    shift: Pair = (0, 0),
    size: Pair = (WIDTH, HEIGHT),
    **style: Any,
) -> d.Warp:
    """Apply the 2 x 2 matrix that `inverse` undoes about `center`, then `shift`."""
    (xx, xy, yx, yy), x, y = inverse, center[0] + shift[0], center[1] + shift[1]
    matrix = xx, xy, center[0] - xx * x - xy * y, yx, yy, center[1] - yx * x - yy * y
    return d.Warp(size[1], size[0], matrix, **style)


def undo_turn(degrees: Value) -> tuple[Formula, Formula, Formula, Formula]:
    """The inverse of a turn counter-clockwise."""
    cosine, sine = f.cos(degrees), f.sin(degrees)
    return cosine, -sine, sine, cosine
