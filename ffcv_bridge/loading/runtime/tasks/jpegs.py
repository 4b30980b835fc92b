"""Reads stored images for traced code, which decodes them only as far as it needs."""

import ctypes
from dataclasses import dataclass

import numpy as np

from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.compiler.ir.samples import find_address
from ffcv_bridge.compiler.kernels.jpeg.files import Scanned, scan
from ffcv_bridge.loading.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.loading.runtime.tasks.base import Placement, Task
from ffcv_bridge.utils.trees import Jpeg, JpegSizes


@dataclass(frozen=True)
class ReadJpegs(Task):
    """Returns a list with a `Jpeg` for each JPEG that is known to be sound, or else the pixels.

    So all damage shows in the first stage, and none in the user's code.
    """

    field: StoredField
    decoder: Task

    placement = Placement.POOL

    def run(self, batch: InFlightBatch) -> list[Jpeg] | Pending:
        scans = self._scan_unverified(batch)
        indices = batch.indices
        is_sound = (self.field.jpeg_sizes[indices] > 0) & ~self.field.unverified[indices]
        if is_sound.all():
            return self._copy(batch, scans)
        jpegs = iter(self._copy(batch.select(is_sound), scans) if is_sound.any() else ())
        rows = np.flatnonzero(~is_sound).tolist()
        others = batch.select(rows)
        decoding = self.decoder.run(others)

        def finish() -> list[object]:
            pixels = iter(decoding.wait())
            batch.damaged.update({rows[row]: error for row, error in others.damaged.items()})
            return [next(jpegs if is_jpeg else pixels) for is_jpeg in is_sound]

        return Pending(finish)

    def _scan_unverified(self, batch: InFlightBatch) -> dict[int, Scanned]:
        """Return those that pass by index, and mark them verified. Decoding would be slower."""
        field = self.field
        indices = batch.indices
        lengths = field.jpeg_sizes[indices] * field.unverified[indices]
        scans: dict[int, Scanned] = {}
        if not lengths.any():
            return scans
        addresses = batch.locate(field.extents.pointers).tolist()
        sizes = field.metadata[["height", "width"]][indices].tolist()

        def scan_rows(rows: slice) -> None:
            for row in filter(lengths.__getitem__, range(rows.start, rows.stop)):
                scanned = scan(ctypes.string_at(addresses[row], int(lengths[row])))
                if scanned and scanned.size == sizes[row]:
                    scans[int(indices[row])] = scanned

        batch.spread(scan_rows).wait()
        field.unverified[list(scans)] = False
        return scans

    def _copy(self, batch: InFlightBatch, scans: dict[int, Scanned]) -> list[Jpeg]:
        """The file's pages may be reused once the first stage has ended."""
        field = self.field
        indices = batch.indices
        entries = self.field.look_up(indices)
        addresses = batch.locate(field.extents.pointers).tolist()
        lengths = field.extents.sizes[indices]
        tables = entries.table_addresses.tolist() if entries else [0] * len(indices)
        table_sizes = entries.table_sizes if entries else np.zeros(len(indices), np.int64)
        for row, index in enumerate(indices.tolist() if scans else ()):
            if scanned := scans.get(index):
                tables[row] = find_address(scanned.memory) + scanned.length
                table_sizes[row] = len(scanned.memory) - scanned.length
        edges = [0, *(lengths + table_sizes).cumsum().tolist()]
        memory = batch.resources.buffers.take_bytes(edges[-1])
        base = find_address(memory)
        sizes = field.metadata[["height", "width"]][indices].tolist()
        jpegs = []
        for row, length in enumerate(lengths.tolist()):
            start, stop = edges[row : row + 2]
            ctypes.memmove(base + start, addresses[row], length)
            if stop - start > length:
                ctypes.memmove(base + start + length, tables[row], stop - start - length)
            jpegs.append(Jpeg((memory[start:stop], JpegSizes(length, *sizes[row]))))
        return jpegs
