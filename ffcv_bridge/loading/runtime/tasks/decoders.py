"""Tasks that read every kind of field except FFCV's images.

`ReadNumbers` and `ReadArrays` replace FFCV's decoders, and give the same values. FFCV's trust the
file's metadata, leave stale bytes after short samples, and are recompiled for every loader.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ffcv_bridge.beton.reading.index import Entries
from ffcv_bridge.beton.reading.jpeg import scan_jpeg
from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.compiler.ir.samples import MAX_PIXELS
from ffcv_bridge.compiler.kernels.gather import gather_rows
from ffcv_bridge.compiler.kernels.jpeg.files import Scanned
from ffcv_bridge.compiler.kernels.jpeg.native import decode_rows
from ffcv_bridge.compiler.kernels.png.images import PngDecoder
from ffcv_bridge.compiler.kernels.vm.jit import call_function
from ffcv_bridge.loading.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.loading.runtime.tasks.base import Placement, Task
from ffcv_bridge.utils.errors import DataError, describe_exception


@dataclass(frozen=True)
class ReadNumbers(Task):
    field: StoredField
    dtype: np.dtype

    def run(self, batch: InFlightBatch) -> np.ndarray:
        return self.field.metadata[batch.indices].astype(self.dtype)[:, None]


@dataclass(frozen=True)
class ReadPlainNumbers(Task):
    """Returns a list of Python's ints or floats."""

    field: StoredField

    def run(self, batch: InFlightBatch) -> list[int] | list[float]:
        return self.field.metadata[batch.indices].tolist()


@dataclass(frozen=True)
class ReadArrays(Task):
    """Copies each sample's bytes to a row of `shape` and `dtype`, with zeros after them."""

    field: StoredField
    shape: tuple[int, ...]
    dtype: np.dtype

    placement = Placement.POOL

    def run(self, batch: InFlightBatch) -> Pending:
        addresses = batch.locate(self.field.extents.pointers)
        sizes = self.field.extents.sizes[batch.indices]
        out = batch.resources.buffers.take((len(batch.indices), *self.shape), self.dtype)

        def copy_rows(rows: slice) -> None:
            table = addresses[rows].ctypes.data, sizes[rows].ctypes.data, len(sizes[rows])
            call_function(gather_rows, out[rows].ctypes.data, out[0].nbytes, *table)

        return batch.spread(copy_rows, lambda _: out)


@dataclass(frozen=True)
class ReadFiles(Task):
    """Returns a list with the result of `parse` on each sample's bytes, using all threads."""

    field: StoredField
    parse: Callable[[bytes], Any]
    # A JPEG with one of these numbers of channels parses to RGB, so it can be decoded in part.
    jpeg_channels: tuple[int, ...] = ()
    defers_decoding: bool = False  # Return a `Scanned` for those, to the program that follows.
    pngs: PngDecoder | None = None  # Does the work of `parse` for most PNG files.

    placement = Placement.POOL

    def run(self, batch: InFlightBatch) -> list[object] | Pending:
        indices = batch.indices
        samples: list[object] = [None] * len(indices)
        addresses = batch.locate(self.field.extents.pointers).tolist()
        sizes = self.field.extents.sizes[indices].tolist()
        damaged: dict[int, DataError] = {}
        entries = self.field.look_up(indices) if self.jpeg_channels else None
        jpegs = self._find_indexed_jpegs(entries) if entries else {}

        def parse_rows(rows: slice) -> None:
            allocate = batch.resources.buffers.take_bytes
            decoded = self.pngs.decode(addresses[rows], sizes[rows], allocate) if self.pngs else {}
            for position, row in enumerate(range(rows.start, rows.stop)):
                if position in decoded:
                    samples[row] = decoded[position]
                    continue
                if batch.stopped.is_set():
                    return
                try:
                    content = ctypes.string_at(addresses[row], sizes[row])
                    if entries is None or row not in jpegs:
                        scanned = scan_jpeg(content) if self.defers_decoding else None
                        samples[row] = scanned or self.parse(content)
                        continue
                    height, width = jpegs[row]
                    table = entries.copy_table(row)
                    if self.defers_decoding:
                        memory = np.frombuffer(content + table, np.uint8)
                        samples[row] = Scanned(memory, sizes[row], (height, width))
                    else:
                        samples[row] = decode_rows(content, height, width, height, table)
                except MemoryError:
                    raise
                except Exception as error:
                    damaged[row] = self.field.refuse(indices[row], describe_exception(error))

        def finish(_: object) -> list[object]:
            batch.damaged.update(damaged)
            return samples

        if self.defers_decoding and len(jpegs) == len(indices):  # Threads would only share the GIL.
            parse_rows(slice(0, len(indices)))
            return finish(None)
        return batch.spread(parse_rows, finish)

    def _find_indexed_jpegs(self, entries: Entries) -> dict[int, list[int]]:
        """Return each one's height and width, by row."""
        heights, widths = (entries.heads[side].astype(np.int64) for side in ("height", "width"))
        is_small = heights * widths <= (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)  # Pillow must object.
        rows = np.flatnonzero(np.isin(entries.heads["channels"], self.jpeg_channels) & is_small)
        return dict(zip(rows.tolist(), np.stack([heights, widths], 1)[rows].tolist(), strict=True))
