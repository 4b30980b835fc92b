"""Writes a dataset's index, whose layout is in `reading/index_format.py`."""

import os
import struct
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ffcv_bridge.beton.reading.checks import JPEG
from ffcv_bridge.beton.reading.index_format import (
    ENTRY,
    HEADER,
    MAGIC,
    OFFSET,
    VERSION,
    checksum_metadata,
    find_index_file,
)
from ffcv_bridge.beton.reading.storage import Storage, StoredField
from ffcv_bridge.beton.writing.staging import Staged
from ffcv_bridge.beton.writing.streams import map_ahead
from ffcv_bridge.compiler.ir.samples import MAX_PIXELS
from ffcv_bridge.compiler.kernels.jpeg.markers import read_frame_header
from ffcv_bridge.compiler.kernels.jpeg.native import compute_checksum, decode_rows, make_seek_table
from ffcv_bridge.utils.cores import count_cores

_SHARE = 0.039  # Of a JPEG's size, its entry may take this much.
_CHUNK_BYTES = 1 << 20  # How much of the dataset a thread takes at a time.
# The parts of an `ENTRY`.
_SEAL = struct.Struct("<Q")
_BODY = struct.Struct("<QHHB")


class JpegShape(NamedTuple):
    height: int
    width: int
    channels: int


class Indexed(NamedTuple):
    """The summary that `write_index` returns."""

    path: Path
    jpegs: int  # The undamaged ones.
    seekable: int
    damaged: int  # The JPEGs in image fields that cannot be decoded.


def make_entry(content: bytes, shape: JpegShape | None) -> bytes:
    """Return a sample's entry, without its seal. `shape` is None unless it claims to be a JPEG."""
    table = b"" if shape is None else fit_seek_table(content, shape)
    if shape is not None and not table:
        try:
            decode_rows(content, shape.height, shape.width, 1)
        except ValueError:  # Loaders will read it to its end, and report the damage.
            shape = None
    return pack_entry(content, shape, table)


def find_jpeg_shape(content: bytes) -> JpegShape | None:
    """Return the shape of a `BytesField`'s sample, if it is a grey or colour JPEG."""
    if (frame := read_frame_header(content)) is not None:
        is_plain = len(frame.sampling) in (1, 3) and not frame.is_lossless
        if is_plain and 0 < frame.height * frame.width <= MAX_PIXELS:
            return JpegShape(frame.height, frame.width, len(frame.sampling))
    return None


def fit_seek_table(content: bytes, shape: JpegShape) -> bytes:
    """Return the table for a JPEG's entry. Unless it is empty, libjpeg-turbo has no warning."""
    capacity = int(len(content) * _SHARE) - ENTRY.itemsize - OFFSET.itemsize
    return make_seek_table(content, shape.height, shape.width, capacity)


def pack_entry(content: bytes, shape: JpegShape | None, table: bytes) -> bytes:
    """Like `make_entry`, but a `shape` vouches that the content is an undamaged JPEG."""
    return _BODY.pack(compute_checksum(content), *(shape or (0, 0, 0))) + table


class IndexWriter:
    """Writes entries to `file` in turn."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q", [file.write(bytes(HEADER.itemsize))])

    def add(self, entry: bytes) -> None:
        number = len(self._offsets) - 1
        size = self._file.write(_SEAL.pack(compute_checksum(entry) ^ number) + entry)
        self._offsets.append(self._offsets[-1] + size)

    def finish(self, dataset: int, record_size: int) -> None:
        """`dataset` is a file descriptor, and `record_size` the bytes of a sample's metadata."""
        self._file.write(np.asarray(self._offsets, OFFSET).data)
        self._file.seek(0)
        header = MAGIC, VERSION, checksum_metadata(dataset, record_size)
        self._file.write(np.array([header], HEADER).tobytes())


def write_index(
    dataset: Path,
    workers: int = 0,
    progress: bool = False,
    custom_fields: Mapping[str, type] | None = None,
) -> Indexed:
    """Index an existing dataset. An earlier index stays in place until this one is complete."""
    storage = Storage(str(dataset), custom_fields or {}, os_cache=False)
    path = find_index_file(dataset)
    _check_destination(path)
    fields = storage.list_indexed_fields()
    count = storage.sample_count

    def index_chunk(samples: range) -> list[bytes]:
        return [_index_sample(field, sample) for sample in samples for field in fields]

    chunks = map_ahead(index_chunk, _list_chunks(fields, count), workers or count_cores())
    found = Counter[str]()
    bar = tqdm(total=count, unit=" samples", disable=not progress)
    with bar, closing(chunks), Staged(path) as staged:
        writer = IndexWriter(staged.file)
        for samples, entries in chunks:
            places = product(samples, fields)
            for (sample, field), entry in zip(places, entries.result(), strict=True):
                writer.add(entry)
                *_, channels = _BODY.unpack_from(entry)
                found["jpegs"] += channels > 0
                found["seekable"] += len(entry) > _BODY.size
                found["damaged"] += not channels and _is_stored_jpeg(field, sample)
            bar.update(len(samples))
        storage.file.check_unchanged()
        writer.finish(storage.file.descriptor, storage.reader.metadata.itemsize)
        staged.sync()
        staged.publish()
    return Indexed(path, found["jpegs"], found["seekable"], found["damaged"])


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Move it away, as the index needs that name.")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(
            f"{path} cannot be written, as its folder is read-only. Make a symbolic link to the "
            "dataset in another folder, and index and load the link."
        )


def _is_stored_jpeg(field: StoredField, sample: int) -> bool:
    return field.holds_images and bool(field.metadata[sample]["mode"] == JPEG)


def _list_chunks(fields: list[StoredField], count: int) -> Iterator[range]:
    size = sum(int(field.extents.sizes.sum()) for field in fields)
    step = min(max(_CHUNK_BYTES * count // max(size, 1), 1), 1024)
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def _index_sample(field: StoredField, sample: int) -> bytes:
    content = field.read_bytes(sample)
    shape = None
    if content and _is_stored_jpeg(field, sample):
        record = field.metadata[sample]
        shape = JpegShape(int(record["height"]), int(record["width"]), 3)
    elif field.holds_bytes:
        shape = find_jpeg_shape(content)
    return make_entry(content, shape)
