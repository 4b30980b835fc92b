"""Reads stored images for traced code, which decodes them only as far as it needs."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.ir.samples import find_address
from ffcv_bridge.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.runtime.tasks.base import Placement, Task
from ffcv_bridge.trees import Jpeg, JpegSizes


@dataclass(frozen=True)
class ReadJpegs(Task):
    """Returns a list with a `Jpeg` for each JPEG that is known to be sound, or else the pixels.

    So all damage shows in the first stage, and none in the user's code.
    """

    field: StoredField
    decoder: Task

    placement = Placement.POOL

    def run(self, batch: InFlightBatch) -> Any:
        field, indices = self.field, batch.indices
        is_sound = (field.jpeg_sizes[indices] > 0) & ~field.unverified[indices]
        samples: list[Any] = [None] * len(indices)
        if (rows := np.flatnonzero(is_sound)).size:
            for row, jpeg in zip(rows.tolist(), self._copy(batch, indices[rows]), strict=True):
                samples[row] = jpeg
        if is_sound.all():
            return samples
        others = np.flatnonzero(~is_sound).tolist()
        part = replace(batch, indices=indices[others], keys=batch.keys[others], damaged={})
        decoding = self.decoder.run(part)

        def finish(parts: list[Any]) -> list[Any]:
            for row, pixels in zip(others, decoding.finish(parts), strict=True):
                samples[row] = pixels
            batch.damaged.update({others[row]: error for row, error in part.damaged.items()})
            return samples

        return Pending(decoding.futures, finish)

    def _copy(self, batch: InFlightBatch, indices: np.ndarray) -> list[Jpeg]:
        """The file's pages may be reused once the first stage has ended."""
        assert batch.pages is not None
        field, entries = self.field, self.field.look_up(indices)
        addresses = batch.pages.locate(field.extents.pointers[indices]).tolist()
        lengths = field.extents.sizes[indices]
        tables = entries.table_addresses.tolist() if entries else []
        edges = [0, *(lengths + (entries.table_sizes if entries else 0)).cumsum().tolist()]
        memory = batch.resources.buffers.take_bytes(edges[-1])
        base, sizes = find_address(memory), field.metadata[["height", "width"]][indices].tolist()
        jpegs = []
        for row, length in enumerate(lengths.tolist()):
            start, stop = edges[row : row + 2]
            ctypes.memmove(base + start, addresses[row], length)
            if stop - start > length:
                ctypes.memmove(base + start + length, tables[row], stop - start - length)
            jpegs.append(Jpeg((memory[start:stop], JpegSizes(length, *sizes[row]))))
        return jpegs
