"""Kernels that store a rendered viewport in the batch, and kernels that apply look-up tables."""

import numba
import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, Settings
from ffcv_bridge.compiler.kernels.vm.frame import RESULT, Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import constant, copy_bytes, pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Constant, Element, Instruction, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import reserve_canvas
from ffcv_bridge.compiler.kernels.vm.viewport import adopt


@kernel(number=int)
def open_result(frame: Frame, settings: Settings) -> int:
    """Record the viewport's size in result `number`, and make that result the destination."""
    result = numba.carray(pointer(frame.results, RESULT), settings.number + 1)[settings.number]
    result.height, result.width = frame.y.size, frame.x.size
    frame.destination = result.destination
    return Status.OK


@kernel(touches_pixels=True)
def store_pixels(frame: Frame, settings: Settings) -> int:
    """Copy the image to the destination as HWC, unless it was decoded there."""
    length = frame.x.size * frame.pixel_size
    for y in range(0 if frame.pixels == frame.destination else frame.y.size):
        copy_bytes(frame.destination + y * length, frame.pixels + y * frame.stride, length)
    return Status.OK


@kernel(touches_pixels=True, element=Element)
def store_planes(frame: Frame, settings: Settings) -> int:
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
    return Status.OK


@kernel(touches_pixels=True, means=int, deviations=int)
def store_normalized_planes(frame: Frame, settings: Settings) -> int:
    """Normalise a float source that is still CHW, and store it as CHW. Settings are float64s."""
    count = frame.y.size * frame.x.size
    for channel in range(frame.channels):
        plane = pointer(frame.pixels + 4 * channel * count, np.float32)
        out = pointer(frame.destination + 4 * channel * count, np.float32)
        mean = np.float32(pointer(settings.means, np.float64)[channel])
        deviation = np.float32(pointer(settings.deviations, np.float64)[channel])
        for i in range(count):
            out[i] = (plane[i] - mean) / deviation
    return Status.OK


@inlined
def _look_up(frame: Frame, out: Floats, table: Floats, planar: bool) -> None:
    height, width, channels = frame.y.size, frame.x.size, frame.channels
    step, plane = (1, height * width) if planar else (channels, 1)
    for y in range(height):
        row = pointer(frame.pixels + y * frame.stride, np.uint8)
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
def store_through_table(frame: Frame, settings: Settings) -> int:
    """Store `table[channel, value]` for each value. It is copied bitwise, so any dtype works.

    Layout: CHW if `planar`, else HWC.
    """
    out = pointer(frame.destination, settings.element)
    table = pointer(settings.table, settings.element)
    _look_up(frame, out, table, settings.planar != 0)
    return Status.OK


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
def store_normalized(frame: Frame, settings: Settings) -> int:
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
    return Status.OK


@kernel(touches_pixels=True, table=int, element=Element)
def apply_table(frame: Frame, settings: Settings) -> int:
    """Replace each value of a uint8 image with `table[channel, value]`.

    Without a `table`, the run-time arguments are the table.
    """
    element = settings.element
    table = settings.table or frame.arguments
    frame.pixel_size = frame.channels * size_of(element)
    stride = frame.x.size * frame.pixel_size
    canvas = reserve_canvas(frame, frame.y.size * stride)
    if not canvas:
        return Status.OUT_OF_MEMORY
    _look_up(frame, pointer(canvas, element), pointer(table, element), False)
    adopt(frame, canvas, stride)
    return Status.OK


@lowers(d.ArgumentTable, GREY_OR_RGB)
def _lower_table(_: d.ArgumentTable, pixels: PixelFormat, salt: int) -> list[Instruction]:
    return [apply_table(table=0, element="u1")]
