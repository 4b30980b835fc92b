"""Tasks that read all fields but FFCV's images.

Two are checked stand-ins for FFCV's decoders, and give the same values. FFCV's own trust the file's
metadata, leave stale bytes after short samples, and are compiled anew for every loader.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.errors import DataError, describe_exception
from ffcv_bridge.kernels.decode import gather_rows
from ffcv_bridge.kernels.jit import call_function
from ffcv_bridge.runtime.job import Job


@dataclass(frozen=True)
class ReadNumbers:
    field: StoredField
    dtype: np.dtype

    def run(self, job: Job) -> np.ndarray:
        return self.field.metadata[job.indices].astype(self.dtype)[:, None]


@dataclass(frozen=True)
class ReadArrays:
    """Copies each sample's bytes to a row of `shape` and `dtype`, with zeros after them."""

    field: StoredField
    shape: tuple[int, ...]
    dtype: np.dtype

    def run(self, job: Job) -> Any:
        assert job.pages is not None
        addresses = job.pages.locate(self.field.extents.pointers[job.indices])
        sizes = self.field.extents.sizes[job.indices]
        out = job.resources.buffers.take((len(job.indices), *self.shape), self.dtype)

        def copy_rows(rows: slice) -> None:
            table = addresses[rows].ctypes.data, sizes[rows].ctypes.data, len(sizes[rows])
            call_function(gather_rows, out[rows].ctypes.data, out[0].nbytes, *table)

        return job.spread(copy_rows, lambda _: out)


@dataclass(frozen=True)
class ReadFiles:
    """Makes a list of what `parse` makes of each sample's bytes, on all threads."""

    field: StoredField
    parse: Callable[[bytes], Any]

    def run(self, job: Job) -> Any:
        assert job.pages is not None
        indices, samples = job.indices, [None] * len(job.indices)
        addresses = job.pages.locate(self.field.extents.pointers[indices]).tolist()
        sizes = self.field.extents.sizes[indices].tolist()
        damaged: dict[int, DataError] = {}

        def parse_rows(rows: slice) -> None:
            for row in range(rows.start, rows.stop):
                if job.stopped.done():
                    return
                try:
                    samples[row] = self.parse(ctypes.string_at(addresses[row], sizes[row]))
                except MemoryError:
                    raise
                except Exception as error:
                    damaged[row] = self.field.refuse(indices[row], describe_exception(error))

        def finish(_: Any) -> list[Any]:
            job.damaged.update(damaged)
            return samples

        return job.spread(parse_rows, finish)
