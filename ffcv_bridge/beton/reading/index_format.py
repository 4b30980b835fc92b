"""The layout of `FILE.index`, which holds checksums and JPEG seek tables for the dataset `FILE`.

The file has a `HEADER`, the entries, and the offsets of all entries and of their end. There is one
entry for each sample and each field whose data lies outside the metadata, ordered by sample. An
entry is an `ENTRY` followed by a seek table, which may be empty. Numbers are little-endian, and
checksums are XXH64.
"""

import os
from pathlib import Path

import numpy as np

from ffcv_bridge.beton.reading import format
from ffcv_bridge.compiler.kernels.jpeg.native import compute_checksum

MAGIC = b"FFCVBIDX"
VERSION = 1

HEADER = np.dtype(
    [
        ("magic", "S8"),
        ("version", "<u8"),
        ("dataset", "<u8"),  # See `checksum_metadata`.
    ]
)
ENTRY = np.dtype(
    [
        # The checksum of the rest of the entry, XOR the entry's number. A loader checks each entry
        # when it first needs it, so that opening an index does not read all of it.
        ("seal", "<u8"),
        ("checksum", "<u8"),  # Of the sample's bytes.
        ("height", "<u2"),  # These three are 0 unless the sample is an undamaged JPEG.
        ("width", "<u2"),
        ("channels", "u1"),
    ]
)
SEAL_SIZE = ENTRY["seal"].itemsize
OFFSET = np.dtype("<i8")

_CHUNK_BYTES = 1 << 20


def find_index_file(dataset: str | Path) -> Path:
    """Return the index's path. A symbolic link shares its target's, if it has none of its own."""
    own = Path(f"{dataset}.index")
    shared = Path(f"{Path(dataset).resolve()}.index")
    can_share = os.path.islink(dataset) and (shared.exists() or os.access(shared.parent, os.W_OK))
    return shared if can_share and not own.exists() else own


def checksum_metadata(descriptor: int, record_size: int) -> int:
    """Return the checksum of a valid dataset's header, metadata and allocation table."""
    header = np.frombuffer(os.pread(descriptor, format.HEADER.itemsize, 0), format.HEADER)[0]
    records = format.HEADER.itemsize + int(header["num_fields"]) * format.DESCRIPTOR.itemsize
    metadata = 0, records + int(header["num_samples"]) * record_size
    allocations = int(header["alloc_table_ptr"]), os.fstat(descriptor).st_size
    checksum = 0
    for start, stop in (metadata, allocations):
        for offset in range(start, stop, _CHUNK_BYTES):
            chunk = os.pread(descriptor, min(stop - offset, _CHUNK_BYTES), offset)
            checksum = compute_checksum(checksum.to_bytes(8, "little") + chunk)
    return checksum
