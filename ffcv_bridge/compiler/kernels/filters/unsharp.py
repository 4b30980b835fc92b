"""Unsharp masking for uint8: a Gaussian blur of the image, and for a soft threshold of a mask."""

import math

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import clip, f32, find_row, swap_canvas
from ffcv_bridge.compiler.kernels.filters.convolution import pad_image
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, kernel
from ffcv_bridge.compiler.kernels.vm.lanes import ROW_LANES, store_lanes, sum_taps
from ffcv_bridge.compiler.kernels.vm.scratch import allocate
from ffcv_bridge.compiler.kernels.vm.viewport import Edge

# OpenCV's weights for a sigma of 0, by the filter's radius and the distance from its centre.
_PRESETS = np.array(
    [[1, 0, 0, 0, 0], [2, 1, 0, 0, 0], [6, 4, 1, 0, 0], [18, 14, 7, 2, 0], [60, 51, 30, 13, 4]]
)


@helper
def _weigh(distance: int, radius: int, sigma: float) -> float:
    if sigma <= 0 and radius < len(_PRESETS):
        return _PRESETS[radius, distance]
    return math.exp(-0.5 * (distance / (sigma if sigma > 0 else 0.3 * (radius - 1) + 0.8)) ** 2)


@helper
def _compute_weights(weights: Floats, radius: int, sigma: float, is_fixed_point: bool) -> None:
    """Fixed-point weights are in 256ths, and each passes its rounding error on to the next."""
    total = 0.0
    error = 0.0
    weights[radius] = 1
    for i in range(2 * radius + 1):
        total += _weigh(abs(i - radius), radius, sigma)
    for i in range(radius):
        wanted = _weigh(radius - i, radius, sigma) / total + error
        weight = np.rint(256 * wanted) / 256 if is_fixed_point else wanted
        weights[i], weights[2 * radius - i] = weight, weight
        error = wanted - weight
        weights[radius] -= 2 * weight


@kernel(touches_pixels=True, is_hard=int, threshold_channels=int)
def unsharp_mask(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the filter's side, sigma, amount, threshold.

    Rounding: at the end, and with a hard threshold after the blur too, whose sums are then exact.
    """
    side = int(frame.values[0])
    amount = f32(frame.values[2])
    threshold = f32(frame.values[3])
    height = frame.y.size
    length = frame.x.size * frame.channels
    byte = np.uint8(0)
    source, canvas = swap_canvas(frame)  # The canvas holds the mask, and then the result.
    padded, stride = pad_image(frame, source, side // 2, Edge.REFLECT.value)
    line = allocate(frame, 4 * (stride + ROW_LANES))  # A row after the vertical pass,
    finished = allocate(frame, 4 * length)  # and after both passes.
    blurred = pointer(finished, np.float32)
    kept = allocate(frame, 4 * height * length)  # Each value's full change.
    down = pointer(allocate(frame, 8 * side), np.int64)
    across = pointer(allocate(frame, 8 * side), np.int64)
    weights = pointer(allocate(frame, 4 * side), np.float32)
    _compute_weights(weights, side // 2, frame.values[1], settings.is_hard != 0)
    for tap in range(side):
        down[tap], across[tap] = tap * stride, 4 * tap * frame.channels
    limits = pointer(kept, np.float32)  # A hard threshold needs no changes kept.
    for i in range(length if settings.is_hard else 0):
        limits[i] = threshold if i % frame.channels < settings.threshold_channels else 0
    for blurs_mask in range(1 if settings.is_hard else 2):
        if blurs_mask:
            padded, _ = pad_image(frame, canvas, side // 2, Edge.REFLECT.value)
        for y in range(height):
            for i in range(0, stride, ROW_LANES):
                total = sum_taps(padded + y * stride + i, byte, down, weights, side)
                store_lanes(line + 4 * i, total, f32(0), 0.0)
            for i in range(0, length, ROW_LANES):
                total = sum_taps(line + 4 * i, f32(0), across, weights, side)
                store_lanes(finished + 4 * i, total, f32(0), 0.0)
            row = find_row(source, y, byte)
            out = find_row(canvas, y, byte)
            changes = pointer(kept + 4 * y * length, np.float32)
            if settings.is_hard:
                for i in range(length):
                    value = f32(row[i])
                    detail = value - np.floor(blurred[i] + f32(0.5))
                    change = amount * detail if abs(detail) > limits[i] else f32(0)
                    out[i] = np.rint(clip(value + change, byte))
            elif blurs_mask:
                for i in range(length):
                    out[i] = np.rint(clip(f32(row[i]) + blurred[i] * changes[i], byte))
            else:
                for i in range(length):
                    value = f32(row[i])
                    detail = value - blurred[i]
                    changes[i] = clip(value + amount * detail, byte) - value
                    out[i] = abs(detail) > threshold


@lowers(d.UnsharpMask)
def _lower_soft(_: d.UnsharpMask, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [unsharp_mask(is_hard=False, threshold_channels=pixels.channels)]


@lowers(d.HardUnsharpMask)
def _lower_hard(mask: d.HardUnsharpMask, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [unsharp_mask(is_hard=True, threshold_channels=mask.threshold_channels)]
