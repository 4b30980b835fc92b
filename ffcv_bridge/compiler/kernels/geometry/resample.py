"""Kernels that render a resized viewport in uint8.

A weighted sum of whole rows vectorises perfectly, but one of pixels within a row does not. So the
horizontal pass transposes a strip of rows, filters it vertically, and transposes it back.
"""

import numpy as np

from ffcv_bridge.compiler.kernels.colour.pixels import Rows, locate_row
from ffcv_bridge.compiler.kernels.geometry.render import start_canvas
from ffcv_bridge.compiler.kernels.geometry.strips import (
    BLOCK,
    VECTOR,
    gather_columns,
    scatter_columns,
    weigh_rows,
)
from ffcv_bridge.compiler.kernels.geometry.taps import Filter, build_taps, find_span, read_weight
from ffcv_bridge.compiler.kernels.vm.arguments import KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import call, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, find_function, helper, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import (
    BETWEEN_PASSES,
    allocate,
    reserve,
    reserve_canvas,
)
from ffcv_bridge.compiler.kernels.vm.viewport import adopt, is_blank, locate_source

Taps = tuple[int, int, int]  # As `build_taps` returns them.


def _transpose(strip: int, rows: int, stride: int, height: int, length: int, to_strip: int) -> None:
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
        return
    for top in range(0, VECTOR if height >= BLOCK else BLOCK, BLOCK):
        for y in range(min(height, BLOCK)):
            row = pointer(rows + (min(top, max(height - BLOCK, 0)) + y) * stride, np.uint8)
            lane = pointer(strip + top + y, np.uint8)
            for x in range(length):
                if to_strip:
                    lane[x * VECTOR] = row[x]
                else:
                    row[x] = lane[x * VECTOR]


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
) -> None:
    """Vertical pass: write `height` rows of `length` bytes. `source` starts at image row `top`."""
    for y in range(height):
        entry = table + y * pitch
        to = out + y * out_stride
        rows = source + (pointer(entry, np.int32)[0] - top) * stride
        if length >= VECTOR:
            for column in range(0, length, VECTOR):
                x = min(column, length - VECTOR)
                weigh_rows(VECTOR, to + x, (rows + x, stride), entry + 4, bits)
        elif length >= BLOCK:
            for column in range(0, length, BLOCK):
                x = min(column, length - BLOCK)
                weigh_rows(BLOCK, to + x, (rows + x, stride), entry + 4, bits)
        else:
            for x in range(length):
                total = 1 << bits >> 1
                for tap in range(pointer(entry, np.int32)[1]):
                    total += pointer(rows, np.uint8)[tap * stride + x] * read_weight(entry, tap)
                pointer(to, np.uint8)[x] = min(max(total >> bits, 0), 255)


@helper
def _filter_x(
    frame: Frame,
    settings: KernelSettings,
    out: Rows,
    source: Rows,
    span: tuple[int, int],
    taps: Taps,
    height: int,
) -> None:
    """Horizontal pass over `height` rows. `source` holds the image's columns in `span`."""
    width = frame.x.stop - frame.x.start
    channels = frame.channels
    source_length = (span[1] - span[0]) * channels
    length = width * channels
    before = allocate(frame, source_length * VECTOR)
    after = allocate(frame, length * VECTOR)
    pixel = channels * VECTOR
    rows = min(height, VECTOR)
    for row in range(0, height, VECTOR):
        y = min(row, height - rows)
        first = locate_row(source, y)
        call(settings.transpose, (before, first, source[1], rows, source_length, 1))
        call(settings.filter_y, (after, pixel, before, pixel, *taps, span[0], width, pixel))
        call(settings.transpose, (after, locate_row(out, y), out[1], rows, length, 0))


@helper
def _filter(frame: Frame, settings: KernelSettings, out: Rows) -> None:
    y, x = frame.y, frame.x
    taps_y = build_taps(frame, y, settings.filter, settings.weights)
    taps_x = build_taps(frame, x, settings.filter, settings.weights)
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
    if vertical_first:
        call(settings.filter_y, (*between, *source, *taps_y, top, height, length))
        _filter_x(frame, settings, out, between, span, taps_x, rows)
    else:
        _filter_x(frame, settings, between, source, span, taps_x, rows)
        call(settings.filter_y, (*out, *between, *taps_y, top, height, length))


@kernel(
    touches_pixels=True,
    filter=int,
    weights=int,
    may_go_vertical_first=int,
    fill=int,
    transpose=int,
    filter_y=int,
)
def resample_viewport(frame: Frame, settings: KernelSettings) -> None:
    """Render a resized viewport, computing only the pixels inside its window.

    Rounding: each of the two passes rounds and clips to uint8, so their order matters. Horizontal
    comes first, but Pillow 13 swaps them for an image that shrinks mostly in height.
    """
    canvas, stride, out = start_canvas(frame, settings.fill)
    if not is_blank(frame):
        _filter(frame, settings, (out, stride))
    adopt(frame, canvas, stride)


def resample(**settings: object) -> Instruction:
    """The inner loops are C functions, as Numba would compile a helper again in each caller."""
    transpose, filter_y = map(find_function, (_transpose, _filter_y))
    return resample_viewport(salt=0, **settings, transpose=transpose, filter_y=filter_y)


@kernel(touches_pixels=True, resizer=int)
def resample_with_ffcv(frame: Frame, settings: KernelSettings) -> None:
    """Render a resized, uncropped RGB viewport with FFCV's binding of OpenCV's INTER_AREA."""
    y, x = frame.y, frame.x
    canvas = reserve_canvas(frame, y.size * x.size * 3)
    source = 0, frame.pixels, y.source, frame.stride // 3
    request = 0, y.source, 0, x.source, canvas, y.size, x.size
    call(settings.resizer, source + request)
    adopt(frame, canvas, x.size * 3)
