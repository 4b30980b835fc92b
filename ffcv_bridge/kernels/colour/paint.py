"""The kernel that fills random boxes (erasing, dropout), in the current image or the result."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.hashing import hash_name
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.kernels.geometry.render import move_to_canvas
from ffcv_bridge.kernels.lowering import PixelFormat, lowers
from ffcv_bridge.kernels.vm.draws import GAMMA, mix
from ffcv_bridge.kernels.vm.expressions import evaluate_terms, flatten
from ffcv_bridge.kernels.vm.frame import Status
from ffcv_bridge.kernels.vm.intrinsics import pointer, size_of
from ffcv_bridge.kernels.vm.jit import Element, Instruction, helper, inlined, kernel


@inlined
def _draw_palette_index(state: Any, count: int, quantile: float) -> Any:
    if quantile:
        return int(quantile * count)
    return np.int64(mix(state) >> np.uint64(32)) * count >> 32


@helper
def _paint_box(frame: Any, out: Any, steps: Any, palette: Any, length: int, is_noise: bool) -> None:
    """`steps` has the row, column and channel strides of `out`, then `palette`'s channel stride."""
    # Fill values use a separate random stream, so that an image and its mask get the same boxes.
    values, state, quantile = frame.values, mix(frame.random), frame.quantile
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


@kernel(
    touches_pixels=True,
    terms=int,
    count=int,
    tries=int,
    palette=int,
    length=int,
    palette_step=int,
    is_noise=int,
    on_result=int,
    planar=int,
    element=Element,
)
def paint_boxes(frame: Any, settings: Any) -> int:
    """Parameters: the box count. For each try, `terms` compute height, width, top, left, fits.

    Each channel of a box, or each value if `is_noise`, gets one of the palette's `length` entries,
    drawn uniformly. Entries are copied bitwise, so the result may have any dtype.
    """
    channels, width = frame.channels, frame.x.size
    if not (settings.on_result or move_to_canvas(frame)):
        return Status.OUT_OF_MEMORY
    out = pointer(frame.destination if settings.on_result else frame.pixels, settings.element)
    row = width * channels if settings.on_result else frame.stride // size_of(settings.element)
    layout = (width, 1, frame.y.size * width) if settings.planar else (row, channels, 1)
    steps = layout[0], layout[1], layout[2], settings.palette_step
    palette = pointer(settings.palette, settings.element)
    for _ in range(int(frame.values[0])):
        for _ in range(settings.tries):
            if not evaluate_terms(frame, settings.terms, settings.count):
                return Status.OUT_OF_MEMORY
            if frame.values[4]:
                _paint_box(frame, out, steps, palette, settings.length, settings.is_noise != 0)
                break
    return Status.OK


@lowers(d.Paint)
def _lower_paint(paint: d.Paint, pixels: PixelFormat, salt: int) -> list[Instruction]:
    if isinstance(paint.fill, str):
        palette = _make_palette(paint.fill, pixels.dtype)
    else:
        palette = torch.from_numpy(pixels.broadcast(paint.fill)).float().to(pixels.dtype)
    is_drawn, terms = isinstance(paint.fill, str), flatten(paint.box.parameters)
    instruction = paint_boxes(
        salt=hash_name(salt, "boxes"),
        terms=terms,
        count=len(terms),
        tries=paint.tries,
        palette=palette.view(torch.uint8).numpy(),
        length=len(palette) if is_drawn else 1,
        palette_step=not is_drawn,
        is_noise=paint.is_noise,
        on_result=pixels.is_result,
        planar=pixels.is_planar,
        element=f"u{pixels.dtype.itemsize}",
    )
    return [replace(instruction, parameters=paint.box.parameters)]


@cache
def _make_palette(distribution: str, dtype: torch.dtype) -> torch.Tensor:
    """Return a palette of equally likely values that represents `distribution`."""
    if distribution == "uint8":
        return torch.arange(256, device="cpu").to(dtype)
    middles = torch.from_numpy((np.arange(d.NORMAL_STEPS) + 0.5) / d.NORMAL_STEPS)
    return torch.special.ndtri(middles).float().to(dtype)
