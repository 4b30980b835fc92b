"""Kernels that fill random boxes (erasing, dropout), in the current image or the result."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.noise import list_quantiles
from ffcv_bridge.compiler.kernels.geometry.render import move_to_canvas
from ffcv_bridge.compiler.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Floats, KernelSettings
from ffcv_bridge.compiler.kernels.vm.draws import GAMMA, draw_up_to, mix
from ffcv_bridge.compiler.kernels.vm.expressions import evaluate_terms, flatten
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import pointer, size_of
from ffcv_bridge.compiler.kernels.vm.jit import Element, Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import allocate
from ffcv_bridge.utils.hashing import hash_name

# The kernel settings that `_make_fill_settings` gives values for.
_FILL: dict[str, Any] = dict.fromkeys(["palette", "length", "palette_step", "is_noise"], int)
_FILL["element"] = Element


@inlined
def _draw_palette_index(state: np.uint64, count: int, quantile: float) -> int | np.int64:
    if quantile:
        return int(quantile * count)
    return np.int64(mix(state) >> np.uint64(32)) * count >> 32


@helper
def _paint_box(
    frame: Frame, out: Floats, steps: tuple[int, ...], palette: Floats, length: int, is_noise: bool
) -> None:
    """`steps` has the row, column and channel strides of `out`, then `palette`'s channel stride."""
    # Fill values use a separate random stream, so that an image and its mask get the same boxes.
    values = frame.values
    state = mix(frame.random)
    quantile = frame.quantile
    top, left = max(int(values[2]), 0), max(int(values[3]), 0)
    bottom = min(int(values[2] + values[0]), frame.y.size)
    width = min(int(values[3] + values[1]), frame.x.size) - left
    for channel in range(frame.channels):
        state += GAMMA
        fill = palette[channel * steps[3] + _draw_palette_index(state, length, quantile)]
        for y in range(top, bottom):
            first = y * steps[0] + left * steps[1] + channel * steps[2]
            if is_noise:
                for x in range(width):
                    state += GAMMA
                    number = channel * steps[3] + _draw_palette_index(state, length, quantile)
                    out[first + x * steps[1]] = palette[number]
            else:
                for x in range(width):
                    out[first + x * steps[1]] = fill


@kernel(touches_pixels=True, terms=int, count=int, tries=int, on_result=int, planar=int, **_FILL)
def paint_boxes(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the box count. For each try, `terms` compute height, width, top, left, fits.

    Each channel of a box, or each value if `is_noise`, gets one of the palette's `length` entries,
    drawn uniformly. Entries are copied bitwise, so the result may have any dtype.
    """
    channels = frame.channels
    width = frame.x.size
    if not settings.on_result:
        move_to_canvas(frame)
    out = pointer(frame.destination if settings.on_result else frame.pixels, settings.element)
    row = width * channels if settings.on_result else frame.stride // size_of(settings.element)
    layout = (width, 1, frame.y.size * width) if settings.planar else (row, channels, 1)
    steps = layout[0], layout[1], layout[2], settings.palette_step
    palette = pointer(settings.palette, settings.element)
    for _ in range(int(frame.values[0])):
        for _ in range(settings.tries):
            evaluate_terms(frame, settings.terms, settings.count)
            if frame.values[4]:
                _paint_box(frame, out, steps, palette, settings.length, settings.is_noise != 0)
                break


@helper
def _draw_cell_size(frame: Frame, remaining: int, cells: int) -> int:
    """Draw the size of the next of `cells` cells, which share `remaining` pixels almost equally."""
    return remaining // cells + (draw_up_to(frame, cells - 1) < remaining % cells)


@inlined
def _place_in_cell(
    frame: Frame, axis: int, start: int, size: int, ratio: float, offset: int
) -> None:
    """Set the box's length and position on axis 0 (y) or 1 (x). A negative `offset` is random."""
    length = min(max(int(size * ratio), 1), size - 1)
    drawn = draw_up_to(frame, size - length)  # Even if unused: it also reseeds a random fill.
    last = (frame.x.size if axis else frame.y.size) - length
    frame.values[axis] = length
    frame.values[2 + axis] = min(start + (drawn if offset < 0 else offset), last)


@kernel(touches_pixels=True, offset_y=int, offset_x=int, **_FILL)
def paint_grid(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: rows, columns, and a box's share of its cell's sides. Fills as `paint_boxes`."""
    rows, columns = int(frame.values[0]), int(frame.values[1])
    ratio = frame.values[2]
    move_to_canvas(frame)
    out = pointer(frame.pixels, settings.element)
    palette = pointer(settings.palette, settings.element)
    steps = frame.stride // size_of(settings.element), frame.channels, 1, settings.palette_step
    lefts = pointer(allocate(frame, 8 * (columns + 1)), np.int64)
    top = 0
    lefts[0] = 0
    for x in range(columns):
        lefts[x + 1] = lefts[x] + _draw_cell_size(frame, frame.x.size - lefts[x], columns - x)
    for y in range(rows):
        height = _draw_cell_size(frame, frame.y.size - top, rows - y)
        for x in range(columns):
            _place_in_cell(frame, 0, top, height, ratio, settings.offset_y)
            width = lefts[x + 1] - lefts[x]
            _place_in_cell(frame, 1, lefts[x], width, ratio, settings.offset_x)
            _paint_box(frame, out, steps, palette, settings.length, settings.is_noise != 0)
        top += height


@lowers(d.Paint)
def _lower_paint(paint: d.Paint, pixels: PixelFormat, salt: int) -> list[Instruction]:
    terms = flatten(paint.box.parameters)
    instruction = paint_boxes(
        salt=hash_name(salt, "boxes"),
        terms=terms,
        count=len(terms),
        tries=paint.tries,
        **_make_fill_settings(paint, pixels),
        on_result=pixels.is_result,
        planar=pixels.is_planar,
    )
    return [replace(instruction, parameters=paint.box.parameters)]


@lowers(d.PaintGrid)
def _lower_grid(grid: d.PaintGrid, pixels: PixelFormat, salt: int) -> list[Instruction]:
    y, x = grid.offset or (-1, -1)
    settings = _make_fill_settings(grid, pixels)
    return [paint_grid(salt=hash_name(salt, "boxes"), offset_y=y, offset_x=x, **settings)]


def _make_fill_settings(paint: d.Paint | d.PaintGrid, pixels: PixelFormat) -> dict[str, object]:
    if isinstance(paint.fill, str):
        palette = _make_palette(paint.fill, pixels.dtype)
    else:
        palette = torch.from_numpy(pixels.broadcast(paint.fill)).float().to(pixels.dtype)
    is_drawn = isinstance(paint.fill, str)
    return {
        "palette": palette.view(torch.uint8).numpy(),
        "length": len(palette) if is_drawn else 1,
        "palette_step": not is_drawn,
        "is_noise": paint.is_noise,
        "element": f"u{pixels.dtype.itemsize}",
    }


@cache
def _make_palette(distribution: str, dtype: torch.dtype) -> torch.Tensor:
    """Return a palette of equally likely values that represents `distribution`."""
    if distribution == "uint8":
        return torch.arange(256, device="cpu").to(dtype)
    return torch.from_numpy(list_quantiles("normal")).to(dtype)
