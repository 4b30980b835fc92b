"""Checked stand-ins for FFCV's decoders of everything but images. They give the same values.

FFCV's own trust the file's metadata, leave stale bytes after short samples, and are compiled anew
for every loader.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ffcv_bridge.dataset.storage import StoredField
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
