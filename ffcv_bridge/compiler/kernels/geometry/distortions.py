"""Locators for lens distortion and for grid distortion. See `remap.py`."""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32
from ffcv_bridge.compiler.kernels.geometry.remap import remap
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import draw_uniform
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, allocate, locate, reserve


def _locate_radially(frame: Frame, y: int, xs: int, ys: int, variant: int) -> None:
    """Parameters: the units of y and of x, the coefficients of r^2 and r^4, and the shift."""
    values = frame.values
    across, down = pointer(xs, np.float32), pointer(ys, np.float32)
    shift = f32(values[4])
    row = f32(y + values[4])
    middle = f32(frame.x.size / 2)
    dy = row - f32(frame.y.size / 2)
    square_y = f32(dy * dy / (values[0] * values[0]))
    per_unit = f32(1 / (values[1] * values[1]))
    quadratic, quartic = f32(values[2]), f32(values[3])
    for x in range(frame.x.size):
        column = f32(np.int32(x)) + shift
        dx = column - middle
        square = dx * dx * per_unit + square_y
        excess = (quartic * square + quadratic) * square
        across[x], down[x] = column + dx * excess, row + dy * excess


@lowers(d.RadialDistortion)
def _lower_radial(lens: d.RadialDistortion, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [remap(_locate_radially, lens.sampling, pixels)]


@helper
def _stretch_axis(
    positions: Floats, length: int, factors: Floats, cells: int, normalizes: int
) -> None:
    """Write the source position of each pixel on an axis, as albumentations 2.0.8 computes it.

    There are `cells` whole cells and a partial one, which is never longer than the others. Any
    pixels beyond that sample position 0. Both end pixels of a cell lie on its boundaries.
    """
    step = length // cells
    scale = 1.0
    for x in range(length):  # The library cannot normalize an axis with fewer pixels than cells.
        positions[x] = x if normalizes and not step else 0
    if normalizes and step:
        factors[cells] *= min(length - cells * step, step) / step
        total = 0.0
        for cell in range(cells + 1):
            total += factors[cell]
        scale = length / step / total
    start = 0.0
    for cell in range(cells + 1):
        count = min(step, length - cell * step)
        end = start + step * (factors[cell] * scale)
        slope = (end - start) / max(count - 1, 1)
        for x in range(count):
            positions[cell * step + x] = x * slope + start
        start = end


@kernel(touches_pixels=True, cells=int, low=float, high=float, normalizes=int)
def draw_grid(frame: Frame, settings: KernelSettings) -> None:
    """Tabulate each column's and then each row's position, in the `BETWEEN_PASSES` slot."""
    table = reserve(frame, BETWEEN_PASSES, 4 * (frame.x.size + frame.y.size))
    factors = pointer(allocate(frame, 8 * (settings.cells + 1)), np.float64)
    for length in (frame.x.size, frame.y.size):
        for cell in range(settings.cells + 1):
            factors[cell] = 1 + draw_uniform(frame, settings.low, settings.high)
        positions = pointer(table, np.float32)
        _stretch_axis(positions, length, factors, settings.cells, settings.normalizes)
        table += 4 * length


def _locate_on_grid(frame: Frame, y: int, xs: int, ys: int, variant: int) -> None:
    positions = pointer(locate(frame, BETWEEN_PASSES), np.float32)
    count = frame.x.size
    across, down = pointer(xs, np.float32), pointer(ys, np.float32)
    row = positions[count + y]
    for x in range(count):
        across[x], down[x] = positions[x], row


@lowers(d.GridDistortion)
def _lower_grid(grid: d.GridDistortion, pixels: PixelFormat, salt: int) -> list[Instruction]:
    low, high = grid.stretch
    draw = draw_grid(salt=salt, cells=grid.cells, low=low, high=high, normalizes=grid.normalizes)
    return [draw, remap(_locate_on_grid, grid.sampling, pixels)]
