"""Kernels that read stored samples."""

import os
from typing import Any

import numpy as np
from numba import types

from ffcv_bridge.kernels._jpeg import FAST_DCT, VERIFY
from ffcv_bridge.kernels.frame import MESSAGE_OFFSET, Status
from ffcv_bridge.kernels.intrinsics import address_of, call, copy_bytes, pointer
from ffcv_bridge.kernels.jit import kernel
from ffcv_bridge.kernels.scratch import reserve_canvas
from ffcv_bridge.kernels.taps import Filter, find_span
from ffcv_bridge.kernels.view import is_blank

_WILL_NEED = os.POSIX_FADV_WILLNEED
_ADVICE_BYTES = 1 << 17  # Linux reads no more than its read-ahead size for one piece of advice.
_advise = types.ExternalFunction(
    "posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32)
)


@kernel(touches_pixels=True, decoder=int, fast=int, filter=int)
def decode_view(frame: Any, settings: Any) -> int:
    """If the source is a JPEG, decode the part that the view needs under `filter`."""
    if not frame.jpeg_size:
        return Status.OK
    top, bottom, left, right = 0, 1, 0, 1
    if settings.filter == Filter.ANY or not is_blank(frame):
        top, bottom = find_span(frame.y, settings.filter)
        left, right = find_span(frame.x, settings.filter)
    canvas = reserve_canvas(frame, (bottom - top) * frame.stride)
    if not canvas:
        return Status.OUT_OF_MEMORY
    jpeg = frame.pixels, frame.jpeg_size, frame.y.source, frame.x.source
    flags = FAST_DCT * settings.fast + VERIFY * frame.verify
    request = top, bottom, left, right, flags, canvas, address_of(frame) + MESSAGE_OFFSET
    first_column = call(settings.decoder, jpeg + request)
    if first_column < 0:
        return Status.DAMAGED
    frame.pixels = canvas - top * frame.stride - first_column * frame.channels
    frame.jpeg_size = frame.verify = 0
    return Status.OK


def gather_rows(out: int, row_size: int, sources: int, sizes: int, count: int) -> int:
    """Copy `count` runs of bytes, given as int64 addresses and sizes, to zero-padded rows."""
    for i in range(count):
        row, size = out + i * row_size, pointer(sizes, np.int64)[i]
        copy_bytes(row, pointer(sources, np.int64)[i], size)
        for position in range(size, row_size):
            pointer(row, np.uint8)[position] = 0
    return Status.OK


def advise_reads(descriptor: int, offsets: int, sizes: int, count: int) -> int:
    """Have Linux start reading `count` ranges of a file, given as int64 offsets and sizes."""
    for i in range(count):
        start = pointer(offsets, np.int64)[i]
        stop = start + pointer(sizes, np.int64)[i]
        for offset in range(start, stop, _ADVICE_BYTES):
            _advise(descriptor, offset, min(stop - offset, _ADVICE_BYTES), _WILL_NEED)
    return Status.OK
