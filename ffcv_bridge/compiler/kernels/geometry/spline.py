"""Draws a displacement field that is a cubic B-spline, and locates pixels by it (see `remap.py`).

The spline is separable. Each row of control points is expanded to the image's width once, and a row
of the field is then a weighted sum of four such rows.
"""

import math

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32
from ffcv_bridge.compiler.kernels.geometry.remap import remap
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import draw_uniform
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, allocate, locate, reserve
from ffcv_bridge.utils.hashing import hash_name


@helper
def _weigh_points(pixel: int, length: int, points: int) -> tuple[int, float, float, float, float]:
    """Return the first of the four control points that move a pixel, and their weights."""
    position = pixel * (points - 3) / max(length - 1, 1)
    first = min(int(position), points - 4)
    after = position - first
    before = 1 - after
    inner = 2 / 3 - after * after * (1 - after / 2), 2 / 3 - before * before * (1 - before / 2)
    return first, f32(before**3 / 6), f32(inner[0]), f32(inner[1]), f32(after**3 / 6)


@kernel(touches_pixels=True, rows=int, columns=int)
def draw_spline(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the radius. Leaves the expanded rows, x's then y's, in `BETWEEN_PASSES`."""
    width = frame.x.size
    count = settings.rows * settings.columns
    memory = allocate(frame, 4 * 2 * count)
    points = pointer(memory, np.float32)
    expanded = pointer(reserve(frame, BETWEEN_PASSES, 4 * 2 * settings.rows * width), np.float32)
    for i in range(count):
        length = frame.values[0] * math.sqrt(draw_uniform(frame, 0.0, 1.0))
        angle = draw_uniform(frame, 0.0, math.tau)
        points[i], points[count + i] = length * math.cos(angle), length * math.sin(angle)
    for x in range(width):
        first, a, b, c, e = _weigh_points(x, width, settings.columns)
        for row in range(2 * settings.rows):
            near = pointer(memory + 4 * (row * settings.columns + first), np.float32)
            expanded[row * width + x] = near[0] * a + near[1] * b + near[2] * c + near[3] * e


def _locate_on_spline(frame: Frame, y: int, xs: int, ys: int, rows: int) -> None:
    width = frame.x.size
    first, a, b, c, e = _weigh_points(y, frame.y.size, rows)
    table = locate(frame, BETWEEN_PASSES)
    for axis in range(2):
        out = pointer(ys if axis else xs, np.float32)
        near = pointer(table + 4 * (axis * rows + first) * width, np.float32)
        for x in range(width):
            shift = near[x] * a + near[width + x] * b
            shift += near[2 * width + x] * c + near[3 * width + x] * e
            out[x] = (f32(y) if axis else f32(np.int32(x))) + shift


@lowers(d.SplineDistortion)
def _lower_spline(spline: d.SplineDistortion, pixels: PixelFormat, salt: int) -> list[Instruction]:
    # The radius is drawn with `salt` too, and the first point must not repeat that draw.
    draw = draw_spline(salt=hash_name(salt, "points"), rows=spline.rows, columns=spline.columns)
    return [draw, remap(_locate_on_spline, spline.sampling, pixels, spline.rows)]
