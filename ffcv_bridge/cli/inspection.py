"""`ffcv-bridge inspect`: what a dataset holds, and which of its samples are damaged."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from ffcv_bridge.beton.reading.checks import JPEG
from ffcv_bridge.beton.reading.classes import read_classes
from ffcv_bridge.beton.reading.index import describe_indexing
from ffcv_bridge.beton.reading.index_format import find_index_file
from ffcv_bridge.beton.reading.storage import Storage, StoredField
from ffcv_bridge.beton.reading.values import choose_parser
from ffcv_bridge.loading.plan.probing import DatasetProber
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.runtime.tasks.decoders import ReadFiles
from ffcv_bridge.utils.cores import count_cores
from ffcv_bridge.utils.errors import DataError
from ffcv_bridge.utils.tables import format_table

_SHOWN_CHARACTERS = 50
_CHUNK_SIZE = 32  # Samples to verify at a time. Each is fully decoded.


def run_inspect(path: Path, reads_all: bool) -> bool:
    """Print a summary of the dataset, and return whether no damage was found."""
    storage = Storage(str(path), {}, os_cache=True).open_index()
    fields = list(storage.fields.values())
    size = path.stat().st_size / 1e6
    page = storage.reader.page_size >> 20
    print(f"{path}: {storage.sample_count:,} samples, {size:,.1f} MB, pages of {page} MiB")
    if classes := read_class_names(path):
        print(describe_classes(classes))
    index = find_index_file(path)
    if any(field.index and field.index.is_usable for field in fields):
        print(f"Index: {index}, {index.stat().st_size / 1e3:,.0f} kB")
    elif storage.list_indexed_fields():
        state = "not used, so no checksums are compared" if index.exists() else "none"
        print(f"Index: {state}. {describe_indexing(str(path))} makes one.")
    rows = [
        (field.name, field.written_as.name, _describe_size(field), _describe_values(field))
        for field in fields
    ]
    print(f"\n{format_table(('field', 'type', 'size', 'holds'), rows)}\n")
    if reads_all:
        return _verify(storage)
    is_damaged = any(field.extents and field.extents.damage.any() for field in fields)
    if is_damaged:
        print("Some samples have damaged metadata. --verify names them.")
    return not is_damaged


def read_class_names(path: Path) -> list[str]:
    """Return the dataset's class names in printable form, or none if they cannot be read."""
    with contextlib.suppress(OSError, DataError):
        return [_escape(name) for name in read_classes(path) or ()]
    return []


def _escape(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def describe_classes(classes: list[str]) -> str:
    shown = _escape(", ".join(classes[:5]))
    return f"Classes ({len(classes):,}): {shown}{' and more' * (len(classes) > 5)}"


def _describe_size(field: StoredField) -> str:
    size = field.metadata.nbytes if field.extents is None else field.extents.sizes.sum()
    return f"{size / 1e6:,.1f} MB"


def _describe_range(values: np.ndarray) -> str:
    """NaN is left out, unless there is nothing else."""
    extremes = np.fmin.reduce(values), np.fmax.reduce(values)
    low, high = (f"{extreme:g}" if values.dtype.kind == "f" else extreme for extreme in extremes)
    return f"{low}" if low == high else f"{low} to {high}"


def _describe_values(field: StoredField) -> str:
    metadata = field.metadata
    if field.holds_images:
        jpegs = np.count_nonzero(metadata["mode"] == JPEG)
        height, width = (_describe_range(metadata[side]) for side in ("height", "width"))
        return f"{jpegs:,} JPEG, {len(metadata) - jpegs:,} raw; height {height}, width {width}"
    if field.holds_bytes:
        return f"{_describe_range(metadata['size'])} bytes each{_describe_first(field)}"
    if field.extents is not None:
        return f"{field.format.dtype} of shape {field.format.shape}"
    return f"{_describe_range(metadata)}, {len(np.unique(metadata)):,} distinct"


def _describe_first(field: StoredField) -> str:
    """Say what the first sample of a field of files or of JSON is."""
    try:
        value = (choose_parser(field) or bytes)(field.read_bytes(0))
    except Exception:  # --verify gives the cause.
        return "; the first is damaged"
    if isinstance(value, Image.Image):
        return f"; first: image of mode {value.mode}, height {value.height}, width {value.width}"
    if isinstance(value, np.ndarray):
        return f"; first: {value.dtype} of shape {value.shape}"
    text = _escape(json.dumps(value, ensure_ascii=False))
    return f"; first: {text[:_SHOWN_CHARACTERS]}{'...' * (len(text) > _SHOWN_CHARACTERS)}"


def _find_damage(storage: Storage) -> Iterator[list[DataError]]:
    """Read every sample, and yield its errors."""
    indices = np.arange(storage.sample_count)
    fields = list(storage.fields.values())
    parsers = ((field, choose_parser(field)) for field in fields if field.holds_bytes)
    readers = [ReadFiles(field, parse) for field, parse in parsers if parse]
    with contextlib.closing(Resources(count_cores(), 0)) as resources:
        prober = DatasetProber(resources, 1, storage, fields, readers, indices)
        for start in range(0, len(indices), _CHUNK_SIZE):
            chunk = indices[start : start + _CHUNK_SIZE]
            damage = [prober.find_damage(field, chunk) for field in fields]
            for row in range(len(chunk)):
                yield [errors[row] for errors in damage if row in errors]


def _verify(storage: Storage) -> bool:
    count = storage.sample_count
    damaged = 0
    is_quiet = not sys.stderr.isatty()
    for errors in tqdm(_find_damage(storage), total=count, unit=" samples", disable=is_quiet):
        damaged += bool(errors)
        for error in errors:
            tqdm.write(error.problem)
    print(f"Damaged samples: {damaged:,} of {count:,}.")
    if damaged:
        print('Write the dataset again, or pass on_error="skip" to leave such samples out.')
    return not damaged
