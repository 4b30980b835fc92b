"""Kernels that convert between sRGB and CIELAB, bit for bit as OpenCV does on uint8 images.

Layout: a row of a Lab image holds all its L values, then all its a values, then all its b values.

OpenCV's conversions are fixed-point arithmetic around look-up tables. A loop with a look-up does
not vectorise, so each row goes through one loop for the look-ups and another for the arithmetic.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ffcv_bridge.compiler.kernels.colour.pixels import f32, find_row, fmax, fmin, swap_canvas
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import Int32, Operand, emits, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import allocate

i32: Any = np.int32  # Numba widens integers to 64 bits, which halves the lanes of a vector.

_WHITE = np.array([0.950456, 1, 1.088754])  # D65, in XYZ.
_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_TO_RGB = np.array(
    [
        [3.240479, -1.53715, -0.498535],
        [-0.969256, 1.875991, 0.041556],
        [0.055648, -0.204043, 1.057311],
    ]
)
# The fixed-point values that stand for 1 on the way to Lab,
_WEIGHT_ONE = 1 << 12
_LINEAR_ONE = 255 * 8
_ROOT_ONE = 1 << 15
# and on the way back.
_ONE = 1 << 14
_ENCODER_ONE = 1 << 12
_RED, _GREEN, _BLUE = map(tuple, np.rint(_TO_RGB * _WHITE * _WEIGHT_ONE).astype(int).tolist())


@cache
def _tabulate_shares() -> np.ndarray:
    """What each value of each channel adds to XYZ: 3 tables of X + (Y << 32), then 3 of Z."""
    encoded = np.arange(256) / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    weights = np.rint(_TO_XYZ / _WHITE[:, None] * _WEIGHT_ONE)
    shares = (weights[..., None] * np.rint(linear * _LINEAR_ONE)).astype(np.int64)
    shares[:, 0] += _WEIGHT_ONE // 2  # Rounds the sum of the three channels.
    return np.stack([shares[0] + (shares[1] << 32), shares[2]])


@cache
def _tabulate_roots() -> np.ndarray:
    """CIELAB's cube root, which is linear near black, of each value of X, Y or Z."""
    linear = np.arange(_LINEAR_ONE + 1, dtype=f32) * f32(1 / _LINEAR_ONE)
    exact = linear.astype(np.float64)
    # OpenCV's cube root is rounded down to 24 bits, which decides a near tie.
    fractions, exponents = np.frexp(np.cbrt(exact))
    roots = np.ldexp(np.floor(fractions * 2**24), exponents - 24)
    roots = np.where(exact < (6 / 29) ** 3, exact * (841 / 108) + 16 / 116, roots)
    return np.rint(roots.astype(f32) * _ROOT_ONE)


@cache
def _tabulate_encoder() -> np.ndarray:
    """The sRGB value of each linear value."""
    linear = np.arange(_ENCODER_ONE) / _ENCODER_ONE
    encoded = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(encoded.astype(f32) * 255).astype(np.uint8)


@inlined
def _scale_root(root: float, gain: float, offset: float) -> float:
    """`root * gain + offset`, to be rounded by truncation. Exact, as it has at most 24 bits."""
    return root * f32(gain / _ROOT_ONE) + f32(offset + 0.5)


@kernel(touches_pixels=True, shares=int, roots=int)
def rgb_to_lab(frame: Frame, settings: KernelSettings) -> None:
    width = frame.x.size
    source, canvas = swap_canvas(frame)
    shares = pointer(settings.shares, np.int64)
    roots = pointer(settings.roots, np.float32)
    xs = pointer(allocate(frame, 4 * width), np.float32)
    ys = pointer(allocate(frame, 4 * width), np.float32)
    zs = pointer(allocate(frame, 4 * width), np.float32)
    for y in range(frame.y.size):
        row = find_row(source, y, np.uint8(0))
        out = find_row(canvas, y, np.uint8(0))
        for i in range(width):
            red, green, blue = row[3 * i], row[3 * i + 1], row[3 * i + 2]
            both = shares[red] + shares[256 + green] + shares[512 + blue]
            z = shares[768 + red] + shares[1024 + green] + shares[1280 + blue]
            xs[i] = roots[(both & 0xFFFFFFFF) >> 12]
            ys[i] = roots[both >> 44]
            zs[i] = roots[z >> 12]
        for i in range(width):
            root_x, root_y, root_z = xs[i], ys[i], zs[i]
            out[i] = _scale_root(root_y, 296, -1336934 / _ROOT_ONE)  # 2.55 * (116 * root - 16)
            out[width + i] = _scale_root(root_x - root_y, 500, 128)
            out[2 * width + i] = _scale_root(root_y - root_z, 200, 128)


@emits(types.int32)
def _multiply(builder: ir.IRBuilder, a: Int32, b: Int32, addend: Int32, shift: Int32) -> Operand:
    """`(a * b + addend) >> shift`, with every step in int32."""
    return builder.ashr(builder.add(builder.mul(a, b), addend), shift)


@inlined
def _expand_lightness(lightness: float) -> tuple[int, int]:
    """Return Y and its cube root."""
    root = lightness * f32(100 * _ONE / (255 * 116)) + f32(16 * _ONE / 116)
    dark, light = lightness * f32(_ONE * 180 / (17 * 29**3)), root * root * root * f32(1 / _ONE**2)
    return i32(np.rint(dark if lightness <= f32(20) else light)), i32(np.rint(root))


@inlined
def _cube(root: int) -> int:
    """Undo CIELAB's cube root."""
    dark = i32(f32(root) * f32(108 / 841 + 4e-8))  # The excess keeps whole quotients whole.
    light = _multiply(_multiply(root, root, 0, 14), root, 0, 14)
    return i32(dark - 290) if root <= 3390 else light


@inlined
def _weigh(weights: tuple[int, ...], x: int, y: int, z: int) -> int:
    """One channel's linear value, as an index of the encoder."""
    total = _multiply(weights[1], y, _multiply(weights[0], x, _ONE // 2, 0), 0)
    total = _multiply(weights[2], z, total, 14)
    return i32(fmin(fmax(total, i32(0)), i32(_ENCODER_ONE - 1)))


@kernel(touches_pixels=True, encoder=int)
def lab_to_rgb(frame: Frame, settings: KernelSettings) -> None:
    width = frame.x.size
    source, canvas = swap_canvas(frame)
    encoder = pointer(settings.encoder, np.uint8)
    linear = pointer(allocate(frame, 12 * width), np.int32)
    for number in range(frame.y.size):
        row = find_row(source, number, np.uint8(0))
        out = find_row(canvas, number, np.uint8(0))
        for i in range(width):
            y, root = _expand_lightness(f32(row[i]))
            # (a - 128) / 500 and (b - 128) / 200, with OpenCV's rounding.
            a = _multiply(row[width + i], 268435, 128 - (4194 << 13), 13)
            b = _multiply(row[2 * width + i], 41943, 16 - (10484 << 9), 9)
            linear[i], linear[width + i] = _cube(i32(root + a)), y
            linear[2 * width + i] = _cube(i32(root - b))
        for i in range(width):  # Joined to the loop above, this would run out of registers.
            x, y, z = linear[i], linear[width + i], linear[2 * width + i]
            linear[i], linear[width + i] = _weigh(_RED, x, y, z), _weigh(_GREEN, x, y, z)
            linear[2 * width + i] = _weigh(_BLUE, x, y, z)
        for i in range(width):
            red, green, blue = linear[i], linear[width + i], linear[2 * width + i]
            red, green, blue = encoder[red], encoder[green], encoder[blue]
            out[3 * i], out[3 * i + 1], out[3 * i + 2] = red, green, blue


def in_lab(*instructions: Instruction) -> list[Instruction]:
    """Return code that runs `instructions` on the Lab version of an RGB image."""
    there = rgb_to_lab(shares=_tabulate_shares(), roots=_tabulate_roots())
    return [there, *instructions, lab_to_rgb(encoder=_tabulate_encoder())]
