"""Kernels that store a rendered viewport in the batch, and kernels that apply look-up tables."""

import numba
import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.pixels import Rows, find_row, swap_canvas
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import RESULT, Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import constant, copy_bytes, pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Constant, Element, Instruction, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import BETWEEN_PASSES, locate

_IN_ARGUMENTS = 0
_IN_SCRATCH = 1


@kernel(number=int)
def open_result(frame: Frame, settings: KernelSettings) -> None:
    """Record the viewport's size in result `number`, and make that result the destination."""
    result = numba.carray(pointer(frame.results, RESULT), settings.number + 1)[settings.number]
    result.height, result.width = frame.y.size, frame.x.size
    frame.destination = result.destination


@kernel(touches_pixels=True)
def store_pixels(frame: Frame, settings: KernelSettings) -> None:
    """Copy the image to the destination as HWC, unless it was decoded there."""
    length = frame.x.size * frame.pixel_size
    for y in range(0 if frame.pixels == frame.destination else frame.y.size):
        copy_bytes(frame.destination + y * length, frame.pixels + y * frame.stride, length)


@kernel(touches_pixels=True, element=Element)
def store_planes(frame: Frame, settings: KernelSettings) -> None:
    """Copy the image to the destination as CHW."""
    height, width, channels = frame.y.size, frame.x.size, frame.channels
    out = pointer(frame.destination, settings.element)
    for y in range(height):
        row = pointer(frame.pixels + y * frame.stride, settings.element)
        for channel in range(channels):
            first = (channel * height + y) * width
            if channels == 3:  # With a constant count the loop vectorises.
                for x in range(width):
                    out[first + x] = row[3 * x + channel]
            else:
                for x in range(width):
                    out[first + x] = row[channels * x + channel]


@kernel(touches_pixels=True, means=int, deviations=int)
def store_normalized_planes(frame: Frame, settings: KernelSettings) -> None:
    """Normalise a float source that is still CHW, and store it as CHW. Settings are float64s."""
    count = frame.y.size * frame.x.size
    for channel in range(frame.channels):
        plane = pointer(frame.pixels + 4 * channel * count, np.float32)
        out = pointer(frame.destination + 4 * channel * count, np.float32)
        mean = np.float32(pointer(settings.means, np.float64)[channel])
        deviation = np.float32(pointer(settings.deviations, np.float64)[channel])
        for i in range(count):
            out[i] = (plane[i] - mean) / deviation


@inlined
def _look_up(frame: Frame, source: Rows, out: Floats, table: Floats, planar: bool) -> None:
    height, width, channels = frame.y.size, frame.x.size, frame.channels
    step, plane = (1, height * width) if planar else (channels, 1)
    for y in range(height):
        row = find_row(source, y, np.uint8(0))
        first = y * width * step
        if channels == 3:
            for x in range(width):
                red, green, blue = row[3 * x], row[3 * x + 1], row[3 * x + 2]
                position = first + x * step
                out[position] = table[red]
                out[position + plane] = table[256 + green]
                out[position + 2 * plane] = table[512 + blue]
        else:
            for channel in range(channels):
                for x in range(width):
                    value = row[channels * x + channel]
                    out[first + x * step + channel * plane] = table[256 * channel + value]


@kernel(touches_pixels=True, table=int, planar=int, element=Element)
def store_through_table(frame: Frame, settings: KernelSettings) -> None:
    """Store `table[channel, value]` for each value. It is copied bitwise, so any dtype works.

    Layout: CHW if `planar`, else HWC.
    """
    out = pointer(frame.destination, settings.element)
    table = pointer(settings.table, settings.element)
    _look_up(frame, (frame.pixels, frame.stride), out, table, settings.planar != 0)


@inlined
def _normalize(
    value: int, constants: tuple[float, float, float], divides: tuple[int, int]
) -> float | np.float32:
    scale, mean, factor = constants
    centred = (np.float32(value) / scale if divides[0] else np.float32(value) * scale) - mean
    return centred / factor if divides[1] else centred * factor


@kernel(
    touches_pixels=True,
    constants=int,
    divides_first=Constant,
    divides_last=Constant,
    planar=Constant,
)
def store_normalized(frame: Frame, settings: KernelSettings) -> None:
    """Store uint8 RGB as `(value * scale - mean) * factor`, in float32. Either `*` may be a `/`.

    `constants` has those three float32s for each channel. Layout: CHW if `planar`, else HWC.
    """
    height, width = frame.y.size, frame.x.size
    at = pointer(settings.constants, np.float32)
    red, green, blue = (at[0], at[1], at[2]), (at[3], at[4], at[5]), (at[6], at[7], at[8])
    divides = constant(settings.divides_first), constant(settings.divides_last)
    step, plane = (1, height * width) if constant(settings.planar) else (3, 1)
    for y in range(height):
        row = pointer(frame.pixels + y * frame.stride, np.uint8)
        out = pointer(frame.destination + 4 * y * width * step, np.float32)
        for x in range(width):
            pixel = row[3 * x], row[3 * x + 1], row[3 * x + 2]
            out[x * step] = _normalize(pixel[0], red, divides)
            out[x * step + plane] = _normalize(pixel[1], green, divides)
            out[x * step + 2 * plane] = _normalize(pixel[2], blue, divides)


@kernel(touches_pixels=True, table=int, element=Element)
def apply_table(frame: Frame, settings: KernelSettings) -> None:
    """Replace each value of a uint8 image with `table[channel, value]`.

    `table` is an address, `_IN_SCRATCH` or `_IN_ARGUMENTS`.
    """
    element = settings.element
    table = settings.table
    if table == _IN_SCRATCH:
        table = locate(frame, BETWEEN_PASSES)
    elif table == _IN_ARGUMENTS:
        table = frame.arguments
    frame.pixel_size = frame.channels * size_of(element)
    source, canvas = swap_canvas(frame)
    _look_up(frame, source, pointer(canvas[0], element), pointer(table, element), False)


def apply_computed_table() -> Instruction:
    """Return the instruction that applies the uint8 table that a kernel has just computed."""
    return apply_table(table=_IN_SCRATCH, element="u1")


@lowers(d.ArgumentTable, GREY_OR_RGB)
def _lower_table(_: d.ArgumentTable, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [apply_table(table=_IN_ARGUMENTS, element="u1")]
