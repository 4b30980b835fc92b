"""Kernels that sample the image at positions which another function computes, row by row.

That function is a *locator*: `locate(frame, y, xs, ys, variant)` writes a float32 source position
for each pixel of output row `y` to the addresses `xs` and `ys`. A pixel's centre is at its index.
Locators are compiled separately, so every distortion shares these kernels, and no map of the whole
image is ever stored. They read `frame.values`, and may keep a table in the `BETWEEN_PASSES` slot.
"""

from collections.abc import Callable

import numba
import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import f32, fmax, fmin
from ffcv_bridge.compiler.kernels.geometry.sampling import (
    FAR,
    NEAREST_SETTINGS,
    SMOOTH_SETTINGS,
    find_settings,
    reserve_buffers,
    sample_nearest,
    sample_smoothly,
)
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import FRAME, Frame
from ffcv_bridge.compiler.kernels.vm.functions import request_function
from ffcv_bridge.compiler.kernels.vm.intrinsics import address_of, call, constant, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.viewport import adopt

Locator = Callable[[Frame, int, int, int, int], None]


@inlined
def _clamp_position(position: float) -> float:
    """Clamp a position to fit an int32, even if it is NaN."""
    return fmin(f32(FAR), fmax(f32(-FAR), position))


@kernel(touches_pixels=True, locator=int, variant=int, **NEAREST_SETTINGS)
def remap_nearest(frame: Frame, settings: KernelSettings) -> None:
    """Rounding: half to even."""
    canvas, tables = reserve_buffers(frame, 1)
    count = frame.x.size
    stride = frame.x.size * frame.pixel_size
    xs, ys = tables[0] + 4 * count, tables[1] + 4 * count
    for y in range(frame.y.size):
        call(settings.locator, (address_of(frame), y, xs, ys, settings.variant))
        for table in (tables[0], tables[1]):
            indices = pointer(table, np.int32)
            positions = pointer(table + 4 * count, np.float32)
            for x in range(count):
                indices[x] = np.int32(np.rint(_clamp_position(positions[x])))
        sample_nearest(frame, canvas + y * stride, tables, settings.edge, settings.fill)
    adopt(frame, canvas, stride)


@kernel(touches_pixels=True, locator=int, variant=int, **SMOOTH_SETTINGS)
def remap_smoothly(frame: Frame, settings: KernelSettings) -> None:
    """Bilinear with 2 `taps`, bicubic with 4. For at most `PIXEL_LANES` channels."""
    taps = constant(settings.taps)
    form = settings.taps, settings.channels, settings.element
    canvas, tables = reserve_buffers(frame, taps)
    count = frame.x.size
    stride = frame.x.size * frame.pixel_size
    xs, ys = tables[0] + 8 * count, tables[1] + 8 * count
    border = settings.rim, settings.edge, settings.fill
    for y in range(frame.y.size):
        call(settings.locator, (address_of(frame), y, xs, ys, settings.variant))
        for table in (tables[0], tables[1]):
            firsts = pointer(table, np.int32)
            fractions = pointer(table + 8 * count, np.float32)
            for x in range(count):
                position = _clamp_position(fractions[x])
                before = np.floor(position)
                firsts[x] = np.int32(before) - (taps // 2 - 1)
                fractions[x] = position - before
        sample_smoothly(frame, canvas + y * stride, tables, border, form)
    adopt(frame, canvas, stride)


def remap(
    locator: Locator, sampling: d.Sampling, pixels: PixelFormat, variant: int = 0
) -> Instruction:
    """Return the instruction that samples the image where `locator` says. It gets `variant`."""
    settings = find_settings(sampling, pixels)
    function = request_function(locator, (numba.from_dtype(FRAME), *[numba.int64] * 4))
    sample = remap_nearest if sampling.filter == "nearest" else remap_smoothly
    return sample(locator=function, variant=variant, **settings)
