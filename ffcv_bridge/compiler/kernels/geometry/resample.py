"""Kernels that render a resized viewport in uint8.

A weighted sum of whole rows vectorises perfectly, but one of pixels within a row does not. So the
horizontal pass transposes a strip of rows, filters it vertically, and transposes it back.
"""

from typing import Any

import numpy as np

from ffcv_bridge.compiler.kernels.geometry.render import start_canvas
from ffcv_bridge.compiler.kernels.geometry.strips import (
    BLOCK,
    VECTOR,
    gather_columns,
    scatter_columns,
    weigh_rows,
)
from ffcv_bridge.compiler.kernels.geometry.taps import (
    PILLOW_BITS,
    Filter,
    build_taps,
    find_span,
    read_weight,
)
from ffcv_bridge.compiler.kernels.vm.arguments import Settings
from ffcv_bridge.compiler.kernels.vm.frame import Frame, Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import call, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, find_function, helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import (
    BETWEEN_PASSES,
    STRIPS,
    TAPS_X,
    TAPS_Y,
    reserve,
    reserve_canvas,
)
from ffcv_bridge.compiler.kernels.vm.viewport import adopt, is_blank, locate_source

Rows = tuple[int, int]  # The address of the first row, and the stride.
Taps = tuple[int, int, int]  # As `build_taps` returns them.


def _transpose(strip: int, rows: int, stride: int, height: int, length: int, to_strip: int) -> int:
    """Copy `height` rows of `length` bytes to a strip, which has a vector for each column, or back.

    Blocks at an edge overlap, so that nothing outside the rows is touched.
    """
    if min(height, length) >= BLOCK:
        for column in range(0, length, BLOCK):
            x = min(column, length - BLOCK)
            if to_strip:
                gather_columns(strip + x * VECTOR, (rows + x, stride), height)
            else:
                scatter_columns(strip + x * VECTOR, (rows + x, stride), height)
        return Status.OK
    for top in range(0, VECTOR if height >= BLOCK else BLOCK, BLOCK):
        for y in range(min(height, BLOCK)):
            row = pointer(rows + (min(top, max(height - BLOCK, 0)) + y) * stride, np.uint8)
            lane = pointer(strip + top + y, np.uint8)
            for x in range(length):
                if to_strip:
                    lane[x * VECTOR] = row[x]
                else:
                    row[x] = lane[x * VECTOR]
    return Status.OK


def _filter_y(
    out: int,
    out_stride: int,
    source: int,
    stride: int,
    table: int,
    pitch: int,
    bits: int,
    top: int,
    height: int,
    length: int,
) -> int:
    """Vertical pass: write `height` rows of `length` bytes. `source` starts at image row `top`."""
    is_wide = bits == PILLOW_BITS
    for y in range(height):
        entry = table + y * pitch
        to = out + y * out_stride
        rows = source + (pointer(entry, np.int32)[0] - top) * stride
        if length >= VECTOR:
            for column in range(0, length, VECTOR):
                x = min(column, length - VECTOR)
                weigh_rows(VECTOR, to + x, (rows + x, stride), entry + 4, bits, is_wide)
        elif length >= BLOCK:
            for column in range(0, length, BLOCK):
                x = min(column, length - BLOCK)
                weigh_rows(BLOCK, to + x, (rows + x, stride), entry + 4, bits, is_wide)
        else:
            for x in range(length):
                total = 1 << bits >> 1
                for tap in range(pointer(entry, np.int32)[1]):
                    total += pointer(rows, np.uint8)[tap * stride + x] * read_weight(entry, tap)
                pointer(to, np.uint8)[x] = min(max(total >> bits, 0), 255)
    return Status.OK


@helper
def _filter_x(
    frame: Frame,
    settings: Settings,
    out: Rows,
    source: Rows,
    span: tuple[int, int],
    taps: Taps,
    height: int,
) -> bool:
    """Horizontal pass over `height` rows. `source` holds the image's columns in `span`."""
    width = frame.x.stop - frame.x.start
    channels = frame.channels
    source_length = (span[1] - span[0]) * channels
    length = width * channels
    before = reserve(frame, STRIPS, (source_length + length) * VECTOR)
    if not before:
        return False
    after = before + source_length * VECTOR
    pixel = channels * VECTOR
    rows = min(height, VECTOR)
    for row in range(0, height, VECTOR):
        y = min(row, height - rows)
        call(
            settings.transpose,
            (before, source[0] + y * source[1], source[1], rows, source_length, 1),
        )
        call(settings.filter_y, (after, pixel, before, pixel, *taps, span[0], width, pixel))
        call(settings.transpose, (after, out[0] + y * out[1], out[1], rows, length, 0))
    return True


@helper
def _filter(frame: Frame, settings: Settings, out: Rows) -> bool:
    y, x = frame.y, frame.x
    taps_y = build_taps(frame, TAPS_Y, y, settings.filter, settings.weights)
    taps_x = build_taps(frame, TAPS_X, x, settings.filter, settings.weights)
    top, bottom = find_span(y, settings.filter)
    span = find_span(x, settings.filter)
    source = locate_source(frame, top, span[0]), frame.stride
    height = y.stop - y.start

    lost_rows, lost_columns = y.source - y.scaled, x.source - x.scaled
    vertical_first: int = settings.may_go_vertical_first and lost_rows > max(0, 2 * lost_columns)
    vertical_first |= settings.filter > Filter.LANCZOS and lost_rows > 0  # Purely for speed.
    rows = height if vertical_first else bottom - top
    length = (span[1] - span[0] if vertical_first else x.stop - x.start) * frame.channels
    between = reserve(frame, BETWEEN_PASSES, rows * length), length
    if not (taps_y[0] and taps_x[0] and between[0]):
        return False
    if vertical_first:
        call(settings.filter_y, (*between, *source, *taps_y, top, height, length))
        return _filter_x(frame, settings, out, between, span, taps_x, rows)
    if not _filter_x(frame, settings, between, source, span, taps_x, rows):
        return False
    call(settings.filter_y, (*out, *between, *taps_y, top, height, length))
    return True


@kernel(
    touches_pixels=True,
    filter=int,
    weights=int,
    may_go_vertical_first=int,
    fill=int,
    transpose=int,
    filter_y=int,
)
def resample_viewport(frame: Frame, settings: Settings) -> int:
    """Render a resized viewport, computing only the pixels inside its window.

    Rounding: each of the two passes rounds and clips to uint8, so their order matters. Horizontal
    comes first, but Pillow 13 swaps them for an image that shrinks mostly in height.
    """
    canvas, stride, out = start_canvas(frame, settings.fill)
    if not (canvas and (is_blank(frame) or _filter(frame, settings, (out, stride)))):
        return Status.OUT_OF_MEMORY
    adopt(frame, canvas, stride)
    return Status.OK


def resample(**settings: Any) -> Instruction:
    """The inner loops are C functions, as Numba would compile a helper again in each caller."""
    settings |= {"transpose": find_function(_transpose), "filter_y": find_function(_filter_y)}
    return resample_viewport(**settings)


@kernel(touches_pixels=True, resizer=int)
def resample_with_ffcv(frame: Frame, settings: Settings) -> int:
    """Render a resized, uncropped RGB viewport with FFCV's binding of OpenCV's INTER_AREA."""
    y, x = frame.y, frame.x
    canvas = reserve_canvas(frame, y.size * x.size * 3)
    if not canvas:
        return Status.OUT_OF_MEMORY
    source = 0, frame.pixels, y.source, frame.stride // 3
    request = 0, y.source, 0, x.source, canvas, y.size, x.size
    call(settings.resizer, source + request)
    adopt(frame, canvas, x.size * 3)
    return Status.OK
