"""The 3 x 3 matrices of perspective warps, as expressions. Each is nine entries, row by row."""

from collections.abc import Sequence
from typing import Any

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.expressions import Expression, Value

Point = tuple[Expression, Expression]  # x, then y.
Matrix = tuple[Any, ...]


def map_square_to(corners: Sequence[Point]) -> Matrix:
    """The matrix that takes the unit square to `corners`, listed clockwise from the top left."""
    (x0, y0), (x1, y1), (x2, y2), (x3, y3) = corners
    right_x, right_y = x1 - x2, y1 - y2
    bottom_x, bottom_y = x3 - x2, y3 - y2
    skew_x, skew_y = x0 - x1 - bottom_x, y0 - y1 - bottom_y  # Zero for a parallelogram.
    determinant = right_x * bottom_y - bottom_x * right_y
    g = (skew_x * bottom_y - bottom_x * skew_y) / determinant
    h = (right_x * skew_y - skew_x * right_y) / determinant
    return x1 - x0 + g * x1, x3 - x0 + h * x3, x0, y1 - y0 + g * y1, y3 - y0 + h * y3, y0, g, h, 1


def invert(matrix: Matrix) -> Matrix:
    """The inverse, up to a factor, which does not change a perspective warp."""

    def at(row: int, column: int) -> Any:
        return matrix[3 * (row % 3) + column % 3]

    return tuple(
        at(j + 1, i + 1) * at(j + 2, i + 2) - at(j + 1, i + 2) * at(j + 2, i + 1)
        for i in range(3)
        for j in range(3)
    )


def apply(matrix: Matrix, x: Value, y: Value) -> Point:
    across, down, depth = (matrix[i] * x + matrix[i + 1] * y + matrix[i + 2] for i in (0, 3, 6))
    return across / depth, down / depth


def scale_input(matrix: Matrix, x: Value, y: Value) -> Matrix:
    return tuple(entry * factor for entry, factor in zip(matrix, (x, y, 1) * 3, strict=True))


def scale_output(matrix: Matrix, x: Value, y: Value) -> Matrix:
    return *(entry * x for entry in matrix[:3]), *(entry * y for entry in matrix[3:6]), *matrix[6:]


def warp(matrix: Matrix, height: Value, width: Value, sampling: d.Sampling) -> d.Perspective:
    """`matrix` takes an output position to the source."""
    return d.Perspective(sampling, height, width, tuple(entry / matrix[8] for entry in matrix[:8]))
