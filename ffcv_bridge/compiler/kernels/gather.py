"""The compiled loop that copies samples of differing lengths into a batch, without the GIL."""

import numpy as np

from ffcv_bridge.compiler.kernels.vm.frame import Status
from ffcv_bridge.compiler.kernels.vm.intrinsics import copy_bytes, pointer


def gather_rows(out: int, row_size: int, sources: int, sizes: int, count: int) -> int:
    """Copy `count` byte ranges, given as int64 addresses and sizes, to zero-padded rows."""
    for i in range(count):
        row = out + i * row_size
        size = pointer(sizes, np.int64)[i]
        copy_bytes(row, pointer(sources, np.int64)[i], size)
        for position in range(size, row_size):
            pointer(row, np.uint8)[position] = 0
    return Status.OK
