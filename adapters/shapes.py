"""Builds the geometric descriptions that several libraries' readers share."""

from typing import Any

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value

Pair = tuple[Value, Value]  # x, then y.
MIDDLE = WIDTH / 2, HEIGHT / 2


def pad(top: Value, bottom: Value, left: Value, right: Value, border: d.Border) -> d.Crop:
    return d.Crop(d.Box(HEIGHT + top + bottom, WIDTH + left + right, -top, -left), border)


def place_in_middle(height: Value, width: Value) -> d.Box:
    return d.Box(height, width, (HEIGHT - height) // 2, (WIDTH - width) // 2)


def place_anywhere(height: Value, width: Value, fits: Value = True) -> d.Box:
    return d.Box(height, width, e.integer(0, HEIGHT - height), e.integer(0, WIDTH - width), fits)


def crop_or_pad_center(height: int, width: int, border: d.Border) -> d.Crop:
    """Centre crop as in torchvision: a small image is padded, with any odd pixel at the end."""

    def center(excess: Expression) -> Expression:
        return e.where(excess < 0, e.trunc(excess / 2), round(excess / 2))

    return d.Crop(d.Box(height, width, center(HEIGHT - height), center(WIDTH - width)), border)


def draw_erased_box(scale: tuple[float, float], ratio: tuple[float, float]) -> d.Box:
    """The box that random erasing paints. `ratio` is height over width."""
    area = e.uniform(*scale) * HEIGHT * WIDTH
    aspect = e.log_uniform(*ratio)
    height, width = round(e.sqrt(area * aspect)), round(e.sqrt(area / aspect))
    return place_anywhere(height, width, (height < HEIGHT) * (width < WIDTH))


def warp(
    inverse: tuple[Value, Value, Value, Value] = (1, 0, 0, 1),
    center: Pair = MIDDLE,
    shift: Pair = (0, 0),
    size: Pair = (WIDTH, HEIGHT),
    **style: Any,
) -> d.Warp:
    """Transform about `center`, then `shift`. `inverse` is the inverse of the 2 x 2 matrix."""
    xx, xy, yx, yy = inverse
    x, y = center[0] + shift[0], center[1] + shift[1]
    matrix = xx, xy, center[0] - xx * x - xy * y, yx, yy, center[1] - yx * x - yy * y
    return d.Warp(size[1], size[0], matrix, **style)


def invert_rotation(degrees: Value) -> tuple[Expression, Expression, Expression, Expression]:
    """The inverse matrix of a counter-clockwise rotation."""
    cosine, sine = e.cos(degrees), e.sin(degrees)
    return cosine, -sine, sine, cosine
