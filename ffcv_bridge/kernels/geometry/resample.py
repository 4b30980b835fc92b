"""Kernels that render a resized viewport in uint8.

A weighted sum of whole rows vectorises perfectly, but one of pixels within a row does not. So the
horizontal pass transposes a strip of rows, filters it vertically, and transposes it back.
"""

from typing import Any

import numpy as np

from ffcv_bridge.kernels.geometry.render import start_canvas
from ffcv_bridge.kernels.geometry.taps import Filter, build_taps, find_span
from ffcv_bridge.kernels.vm.frame import Status
from ffcv_bridge.kernels.vm.intrinsics import (
    BLOCK,
    call,
    pointer,
    transpose_block,
    weigh_rows,
)
from ffcv_bridge.kernels.vm.jit import helper, kernel
from ffcv_bridge.kernels.vm.scratch import (
    BETWEEN_PASSES,
    STRIPS,
    TAPS_X,
    TAPS_Y,
    reserve,
    reserve_canvas,
)
from ffcv_bridge.kernels.vm.viewport import adopt, is_blank, locate_source

_STRIP = 32

Rows = tuple[int, int]  # The address of the first row, and the stride.
Taps = tuple[int, int, int]  # As `build_taps` returns them.


@helper
def _transpose(out: Rows, source: Rows, height: int, width: int) -> None:
    """Transpose `height` x `width` bytes. Edge blocks overlap, so nothing outside is touched."""
    if min(height, width) < BLOCK:
        for y in range(height):
            for x in range(width):
                value = pointer(source[0], np.uint8)[y * source[1] + x]
                pointer(out[0], np.uint8)[x * out[1] + y] = value
        return
    for column in range(0, width, BLOCK):
        x = min(column, width - BLOCK)
        for row in range(0, height, BLOCK):
            y = min(row, height - BLOCK)
            transpose_block(
                out[0] + x * out[1] + y, out[1], source[0] + y * source[1] + x, source[1]
            )


@helper
def _filter_y(out: Rows, source: Rows, top: int, taps: Taps, height: int, length: int) -> None:
    """Vertical pass: write `height` rows of `length` bytes. `source` starts at image row `top`."""
    table, pitch, bits = taps
    for y in range(height):
        entry, to = table + y * pitch, out[0] + y * out[1]
        rows = source[0] + (pointer(entry, np.int32)[0] - top) * source[1]
        if length < _STRIP:
            for x in range(length):
                weigh_rows(1, to + x, rows + x, source[1], entry + 4, bits)
        else:
            for column in range(0, length, _STRIP):
                x = min(column, length - _STRIP)
                weigh_rows(_STRIP, to + x, rows + x, source[1], entry + 4, bits)


@helper
def _filter_x(
    frame: Any, out: Rows, source: Rows, span: tuple[int, int], taps: Taps, height: int
) -> bool:
    """Horizontal pass over `height` rows. `source` holds the image's columns in `span`."""
    width, channels = frame.x.stop - frame.x.start, frame.channels
    source_length, length = (span[1] - span[0]) * channels, width * channels
    before = reserve(frame, STRIPS, (source_length + length) * _STRIP)
    if not before:
        return False
    after, pixel, rows = before + source_length * _STRIP, channels * _STRIP, min(height, _STRIP)
    for row in range(0, height, _STRIP):
        y = min(row, height - rows)
        _transpose((before, _STRIP), (source[0] + y * source[1], source[1]), rows, source_length)
        _filter_y((after, pixel), (before, pixel), span[0], taps, width, pixel)
        _transpose((out[0] + y * out[1], out[1]), (after, _STRIP), length, rows)
    return True


@helper
def _filter(frame: Any, settings: Any, out: Rows) -> bool:
    y, x = frame.y, frame.x
    taps_y = build_taps(frame, TAPS_Y, y, settings.filter, settings.weights)
    taps_x = build_taps(frame, TAPS_X, x, settings.filter, settings.weights)
    (top, bottom), span = find_span(y, settings.filter), find_span(x, settings.filter)
    source, height = (locate_source(frame, top, span[0]), frame.stride), y.stop - y.start

    lost_rows, lost_columns = y.source - y.scaled, x.source - x.scaled
    vertical_first = settings.may_go_vertical_first and lost_rows > max(0, 2 * lost_columns)
    vertical_first |= settings.filter > Filter.LANCZOS and lost_rows > 0  # Purely for speed.
    rows = height if vertical_first else bottom - top
    length = (span[1] - span[0] if vertical_first else x.stop - x.start) * frame.channels
    between = reserve(frame, BETWEEN_PASSES, rows * length), length
    if not (taps_y[0] and taps_x[0] and between[0]):
        return False
    if vertical_first:
        _filter_y(between, source, top, taps_y, height, length)
        return _filter_x(frame, out, between, span, taps_x, rows)
    if not _filter_x(frame, between, source, span, taps_x, rows):
        return False
    _filter_y(out, between, top, taps_y, height, length)
    return True


@kernel(touches_pixels=True, filter=int, weights=int, may_go_vertical_first=int, fill=int)
def resample_viewport(frame: Any, settings: Any) -> int:
    """Render a resized viewport, computing only the pixels inside its window.

    Rounding: each of the two passes rounds and clips to uint8, so their order matters. Horizontal
    comes first, but Pillow 13 swaps them for an image that shrinks mostly in height.
    """
    canvas, stride, out = start_canvas(frame, settings.fill)
    if not (canvas and (is_blank(frame) or _filter(frame, settings, (out, stride)))):
        return Status.OUT_OF_MEMORY
    adopt(frame, canvas, stride)
    return Status.OK


@kernel(touches_pixels=True, resizer=int)
def resample_with_ffcv(frame: Any, settings: Any) -> int:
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
