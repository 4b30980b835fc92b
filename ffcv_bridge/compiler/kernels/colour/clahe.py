"""Contrast-limited adaptive histogram equalisation (CLAHE), with OpenCV's rounding.

Each tile of a grid gets an equalisation table, and a pixel blends the tables of the four nearest
tiles. Only the first `width` bytes of a row change: the grey values, or a Lab image's lightness.
"""

import numpy as np

from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour.lab import i32, in_lab
from ffcv_bridge.compiler.kernels.colour.pixels import (
    Rows,
    f32,
    find_row,
    fmin,
    locate_row,
    swap_canvas,
)
from ffcv_bridge.compiler.kernels.lowering import GREY_OR_RGB, PixelFormat, lowers
from ffcv_bridge.compiler.kernels.vm.arguments import Integers, KernelSettings
from ffcv_bridge.compiler.kernels.vm.frame import Frame
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes, pointer
from ffcv_bridge.compiler.kernels.vm.jit import Instruction, helper, inlined, kernel
from ffcv_bridge.compiler.kernels.vm.scratch import allocate
from ffcv_bridge.compiler.kernels.vm.viewport import Edge, fold

_MAX_TILES = 1 << 16


@helper
def _count_row_of_tiles(
    frame: Frame, source: Rows, counts: Integers, top: int, tile: tuple[int, int], columns: int
) -> None:
    """Write a histogram for each tile. Where a tile reaches beyond the image, that is mirrored."""
    tile_height, tile_width = tile
    width = frame.x.size
    reflect = int(Edge.REFLECT.value)
    inside = min(width // tile_width, columns)
    for i in range(256 * columns):
        counts[i] = 0
    for y in range(top, top + tile_height):
        row = find_row(source, fold(y, frame.y.size, reflect), np.uint8(0))
        for x in range(tile_width):  # Alternate tiles: neighbours often share a bin, which stalls.
            for column in range(inside):
                counts[256 * column + row[column * tile_width + x]] += 1
        for column in range(inside, columns):
            for x in range(column * tile_width, (column + 1) * tile_width):
                counts[256 * column + row[x if x < width else fold(x, width, reflect)]] += 1


@helper
def _tabulate(counts: Integers, limit: int, area: int, table: Integers) -> None:
    """Clip a histogram at `limit`, spread the excess over all bins, and equalise the result."""
    excess = i32(0)
    for value in range(256):
        kept = fmin(counts[value], i32(limit))
        excess = i32(excess + counts[value] - kept)
        counts[value] = kept
    rest = excess & 255
    total = 0
    scale = f32(255) / f32(area)
    step = 256 // max(rest, 1)
    for number in range(rest):
        counts[number * step] += 1
    for value in range(256):
        total += counts[value] + (excess >> 8)
        table[value] = np.rint(f32(total) * scale)


@inlined
def _locate(position: int, tile_size: int, tiles: int) -> tuple[int, float]:
    """Return how many tiles have their centre before `position`, and the next one's weight."""
    place = f32(position) * (f32(1) / f32(tile_size)) - f32(0.5)
    return min(int(np.floor(place)) + 1, tiles), place - np.floor(place)


@helper
def _pack_corners(packed: Integers, above: Integers, below: Integers, columns: int) -> None:
    """Interleave the four tables around each cell between tile centres, for a single look-up."""
    for cell in range(columns + 1):
        left, right = 256 * max(cell - 1, 0), 256 * min(cell, columns - 1)
        for value in range(256):
            upper = above[left + value] | above[right + value] << 8
            lower = below[left + value] | below[right + value] << 8
            packed[256 * cell + value] = upper | lower << 16


@inlined
def _blend_pair(pair: int, weight: float) -> float:
    """Blend the two lowest bytes of `pair`."""
    return f32(i32(pair & 255)) * (f32(1) - weight) + f32(i32(pair >> 8 & 255)) * weight


@kernel(touches_pixels=True, rows=int, columns=int)
def equalize_tiles(frame: Frame, settings: KernelSettings) -> None:
    """Parameters: the clip limit, as a multiple of a histogram's mean. Zero means no limit."""
    height, width = frame.y.size, frame.x.size
    rows, columns = settings.rows, settings.columns
    source, canvas = swap_canvas(frame)
    tables = allocate(frame, 256 * rows * columns)
    bins = allocate(frame, 1024 * (columns + 1))  # First histograms, then packed tables.
    # If either side is not a whole number of tiles, OpenCV enlarges the tiles along both.
    extra = 1 if height % rows or width % columns else 0
    tile = height // rows + extra, width // columns + extra
    area = tile[0] * tile[1]
    share = fmin(frame.values[0], 256.0)
    limit = max(int(share * area / 256), 1) if share > 0 else area
    for row in range(rows):
        _count_row_of_tiles(frame, source, pointer(bins, np.int32), row * tile[0], tile, columns)
        for column in range(columns):
            table = pointer(tables + 256 * (row * columns + column), np.uint8)
            _tabulate(pointer(bins + 1024 * column, np.int32), limit, area, table)

    starts = pointer(allocate(frame, 4 * width), np.int32)
    weights = pointer(allocate(frame, 4 * width), np.float32)
    packed = pointer(bins, np.uint32)
    corners = pointer(allocate(frame, 4 * width), np.uint32)
    for x in range(width):
        cell, weights[x] = _locate(x, tile[1], columns)
        starts[x] = 256 * cell
    packed_band = -1
    for y in range(height):
        band, down = _locate(y, tile[0], rows)
        if band != packed_band:
            above = pointer(tables + 256 * columns * max(band - 1, 0), np.uint8)
            below = pointer(tables + 256 * columns * min(band, rows - 1), np.uint8)
            _pack_corners(packed, above, below, columns)
            packed_band = band
        values = find_row(source, y, np.uint8(0))
        out = find_row(canvas, y, np.uint8(0))
        for x in range(width):
            corners[x] = packed[starts[x] + values[x]]
        for x in range(width):
            upper = _blend_pair(corners[x], weights[x])
            lower = _blend_pair(corners[x] >> 16, weights[x])
            out[x] = np.rint(upper * (f32(1) - down) + lower * down)
        copy_bytes(locate_row(canvas, y) + width, locate_row(source, y) + width, canvas[1] - width)


@lowers(d.EqualizeTiles, GREY_OR_RGB)
def _lower(tiles: d.EqualizeTiles, pixels: PixelFormat, salt: int) -> list[Instruction]:
    if tiles.rows * tiles.columns > _MAX_TILES:
        raise d.Declined(f"it has over {_MAX_TILES} tiles")
    equalizing = equalize_tiles(rows=tiles.rows, columns=tiles.columns)
    return [equalizing] if pixels.channels == 1 else in_lab(equalizing)
