"""Kernels that render a resized view.

Weighing whole rows vectorises perfectly and weighing the pixels within a row does not. So the
horizontal pass transposes a strip of rows, weighs what are then rows, and transposes back.
"""

from typing import Any

import numpy as np

from ffcv_bridge.kernels.frame import Status
from ffcv_bridge.kernels.intrinsics import (
    BLOCK,
    call,
    copy_bytes,
    multiply_add,
    pointer,
    size_of,
    transpose_block,
    weigh_rows,
)
from ffcv_bridge.kernels.jit import Element, helper, kernel
from ffcv_bridge.kernels.lanes import LANES, add_weighted, load_lanes, store_lanes, zero_lanes
from ffcv_bridge.kernels.render import start_canvas
from ffcv_bridge.kernels.scratch import (
    BETWEEN_PASSES,
    STRIPS,
    TAPS_X,
    TAPS_Y,
    reserve,
    reserve_canvas,
)
from ffcv_bridge.kernels.taps import Filter, Weights, build_taps, find_span
from ffcv_bridge.kernels.view import adopt, is_blank, locate_source

_STRIP = 32

Rows = tuple[int, int]  # The address of the first row, and the stride.
Taps = tuple[int, int, int]  # As `build_taps` returns them.


@helper
def _transpose(out: Rows, source: Rows, height: int, width: int) -> None:
    """Transpose `height` x `width` bytes. Edge blocks overlap, so nothing outside is touched."""
    if min(height, width) < BLOCK:
        for y in range(height):
            for x in range(width):
                level = pointer(source[0], np.uint8)[y * source[1] + x]
                pointer(out[0], np.uint8)[x * out[1] + y] = level
        return
    for column in range(0, width, BLOCK):
        x = min(column, width - BLOCK)
        for row in range(0, height, BLOCK):
            y = min(row, height - BLOCK)
            transpose_block(
                out[0] + x * out[1] + y, out[1], source[0] + y * source[1] + x, source[1]
            )


@helper
def _filter_down(out: Rows, source: Rows, top: int, taps: Taps, height: int, length: int) -> None:
    """Make `height` rows of `length` bytes. `source` starts at row `top` of the image."""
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
def _filter_across(
    frame: Any, out: Rows, source: Rows, span: tuple[int, int], taps: Taps, height: int
) -> bool:
    """Make the visible columns of `height` rows. `source` holds the image's columns in `span`."""
    width, channels = frame.x.stop - frame.x.start, frame.channels
    source_length, length = (span[1] - span[0]) * channels, width * channels
    before = reserve(frame, STRIPS, (source_length + length) * _STRIP)
    if not before:
        return False
    after, pixel, rows = before + source_length * _STRIP, channels * _STRIP, min(height, _STRIP)
    for row in range(0, height, _STRIP):
        y = min(row, height - rows)
        _transpose((before, _STRIP), (source[0] + y * source[1], source[1]), rows, source_length)
        _filter_down((after, pixel), (before, pixel), span[0], taps, width, pixel)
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
    down_first = settings.may_go_down_first and lost_rows > max(0, 2 * lost_columns)
    down_first |= settings.filter > Filter.LANCZOS and lost_rows > 0  # Only because it is quicker.
    rows = height if down_first else bottom - top
    length = (span[1] - span[0] if down_first else x.stop - x.start) * frame.channels
    between = reserve(frame, BETWEEN_PASSES, rows * length), length
    if not (taps_y[0] and taps_x[0] and between[0]):
        return False
    if down_first:
        _filter_down(between, source, top, taps_y, height, length)
        return _filter_across(frame, out, between, span, taps_x, rows)
    if not _filter_across(frame, between, source, span, taps_x, rows):
        return False
    _filter_down(out, between, top, taps_y, height, length)
    return True


@kernel(touches_pixels=True, filter=int, weights=int, may_go_down_first=int, fill=int)
def resample_view(frame: Any, settings: Any) -> int:
    """Render a resized view, computing only the pixels inside its window.

    Rounding: each of the two passes rounds and clips to uint8, so their order matters. It is
    across, then down; Pillow 13 swaps them for an image that shrinks mostly in height.
    """
    canvas, stride, out = start_canvas(frame, settings.fill)
    if not (canvas and (is_blank(frame) or _filter(frame, settings, (out, stride)))):
        return Status.OUT_OF_MEMORY
    adopt(frame, canvas, stride)
    return Status.OK


@kernel(touches_pixels=True, filter=int, fill=int, element=Element)
def resample_in_floats(frame: Any, settings: Any) -> int:
    """As `resample_view`, but nothing is rounded or clipped until a uint8 result is stored."""
    canvas, stride, out = start_canvas(frame, settings.fill)
    if not canvas:
        return Status.OUT_OF_MEMORY
    if not is_blank(frame):
        element, channels = settings.element, frame.channels
        left, right = find_span(frame.x, settings.filter)
        length, width = (right - left) * channels, frame.x.stop - frame.x.start
        table_y, pitch_y, _ = build_taps(frame, TAPS_Y, frame.y, settings.filter, Weights.FLOAT)
        table_x, pitch_x, _ = build_taps(frame, TAPS_X, frame.x, settings.filter, Weights.FLOAT)
        between = reserve(frame, BETWEEN_PASSES, 4 * length)
        finished = reserve(frame, STRIPS, width * frame.pixel_size)  # Lanes may run over its end.
        if not (table_y and table_x and between and finished):
            return Status.OUT_OF_MEMORY
        for y in range(frame.y.stop - frame.y.start):
            _sum_rows(
                frame, pointer(between, np.float32), table_y + y * pitch_y, left, length, element
            )
            for x in range(width):
                entry = table_x + x * pitch_x
                first = between + 4 * channels * (pointer(entry, np.int32)[0] - left)
                for channel in range(0, channels, LANES):
                    total = zero_lanes()
                    for tap in range(pointer(entry, np.int32)[1]):
                        values = load_lanes(first + 4 * (tap * channels + channel), np.float32(0))
                        total = add_weighted(total, values, pointer(entry, np.float32)[2 + tap])
                    to = finished + (x * channels + channel) * size_of(element)
                    store_lanes(to, total, element, 0.5)
            copy_bytes(out + y * stride, finished, width * frame.pixel_size)
    adopt(frame, canvas, stride)
    return Status.OK


@helper
def _sum_rows(frame: Any, sums: Any, entry: int, left: int, length: int, element: Any) -> None:
    for i in range(length):
        sums[i] = 0
    for tap in range(pointer(entry, np.int32)[1]):
        row = pointer(locate_source(frame, pointer(entry, np.int32)[0] + tap, left), element)
        weight = pointer(entry, np.float32)[2 + tap]
        for i in range(length):
            sums[i] = multiply_add(row[i], weight, sums[i])


@kernel(touches_pixels=True, resizer=int)
def resample_with_ffcv(frame: Any, settings: Any) -> int:
    """Render a resized RGB view with no window, through FFCV's call of OpenCV's INTER_AREA."""
    y, x = frame.y, frame.x
    canvas = reserve_canvas(frame, y.size * x.size * 3)
    if not canvas:
        return Status.OUT_OF_MEMORY
    source = 0, frame.pixels, y.source, frame.stride // 3
    request = 0, y.source, 0, x.source, canvas, y.size, x.size
    call(settings.resizer, source + request)
    adopt(frame, canvas, x.size * 3)
    return Status.OK
