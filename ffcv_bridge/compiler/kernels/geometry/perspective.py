"""Locators for a perspective warp, each in one library's arithmetic. See `remap.py`.

`frame.values` holds the new size, then the matrix without its last entry, which is 1.
"""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32
from ffcv_bridge.compiler.kernels.geometry.crops import scale
from ffcv_bridge.compiler.kernels.geometry.remap import remap
from ffcv_bridge.compiler.kernels.geometry.sampling import FAR
from ffcv_bridge.compiler.kernels.geometry.warp import torch_uses_fma
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import multiply_add, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, inlined


def _locate_as_opencv(frame: Frame, y: int, xs: int, ys: int, variant: int) -> None:
    v = frame.values
    across, down = pointer(xs, np.float32), pointer(ys, np.float32)
    a, d, g = f32(v[2]), f32(v[5]), f32(v[8])
    c, f, i = f32(v[3] * y + v[4]), f32(v[6] * y + v[7]), f32(v[9] * y + 1)
    for x in range(frame.x.size):
        u = f32(np.int32(x))
        depth = multiply_add(g, u, i)
        across[x], down[x] = multiply_add(a, u, c) / depth, multiply_add(d, u, f) / depth


@inlined
def _read_matrix(frame: Frame) -> tuple[float, ...]:
    """Return the matrix in float32, to which torchvision rounds it for PIL images too."""
    v = frame.values
    return f32(v[2]), f32(v[3]), f32(v[4]), f32(v[5]), f32(v[6]), f32(v[7]), f32(v[8]), f32(v[9])


def _locate_as_pillow(frame: Frame, y: int, xs: int, ys: int, is_nearest: int) -> None:
    """Decides in float64 which pixel is the nearest, and whether a position is in the image."""
    a, b, c, d, e, f, g, h = _read_matrix(frame)
    across, down = pointer(xs, np.float32), pointer(ys, np.float32)
    v = y + 0.5
    height, width = float(frame.y.source), float(frame.x.source)
    for x in range(frame.x.size):
        u = np.int32(x) + 0.5
        depth = g * u + h * v + 1
        column, row = (a * u + b * v + c) / depth, (d * u + e * v + f) / depth
        is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        column, row = (np.floor(column), np.floor(row)) if is_nearest else (column - 0.5, row - 0.5)
        across[x], down[x] = column if is_inside else FAR, row


@inlined
def _multiply(u: float, v: float, row: tuple[float, ...], fma: int) -> float:
    return (multiply_add(v, row[1], u * row[0]) if fma else v * row[1] + u * row[0]) + row[2]


def _locate_as_torch(frame: Frame, y: int, xs: int, ys: int, fma: int) -> None:
    """Scales to -1..1 and back, as torchvision and `grid_sample` do."""
    a, b, c, d, e, f, g, h = _read_matrix(frame)
    across, down = pointer(xs, np.float32), pointer(ys, np.float32)
    v = f32(y + 0.5)
    one = f32(1)
    half_y, half_x = f32(frame.y.source / 2), f32(frame.x.source / 2)
    for_x, for_y = (a / half_x, b / half_x, c / half_x), (d / half_y, e / half_y, f / half_y)
    for x in range(frame.x.size):
        u = f32(np.int32(x)) + f32(0.5)
        depth = _multiply(u, v, (g, h, one), fma)
        across[x] = multiply_add(_multiply(u, v, for_x, fma) / depth - one + one, half_x, f32(-0.5))
        down[x] = multiply_add(_multiply(u, v, for_y, fma) / depth - one + one, half_y, f32(-0.5))


@lowers(d.Perspective)
def _lower_perspective(warp: d.Perspective, pixels: PixelFormat, salt: int) -> list[Instruction]:
    sampling = warp.sampling
    if sampling.rounding == "pillow":
        return [scale(), remap(_locate_as_pillow, sampling, pixels, sampling.filter == "nearest")]
    if sampling.rounding == "torch":
        return [scale(), remap(_locate_as_torch, sampling, pixels, torch_uses_fma())]
    return [scale(), remap(_locate_as_opencv, sampling, pixels)]
