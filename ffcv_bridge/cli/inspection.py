"""`ffcv-bridge inspect`: what a dataset holds, and which of its samples are damaged."""

import contextlib
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from ffcv.types import TYPE_ID_HANDLER
from tqdm import tqdm

from ffcv_bridge.cores import count_cores
from ffcv_bridge.dataset.checks import JPEG
from ffcv_bridge.dataset.files import parse_image, parse_json
from ffcv_bridge.dataset.storage import Storage, StoredField
from ffcv_bridge.plan.probing import DatasetProber
from ffcv_bridge.runtime.resources import Resources
from ffcv_bridge.runtime.tasks.decoders import ReadFiles
from ffcv_bridge.tables import format_table
from ffcv_bridge.writing.write import find_classes_file

_AT_ONCE = 32  # Samples, each decoded whole.


def run_inspect(path: Path, verify: bool) -> bool:
    """Return whether no damage was found."""
    storage = Storage(str(path), {}, os_cache=True)
    reader, fields = storage.reader, list(storage.fields.values())
    types = [TYPE_ID_HANDLER[each].__name__ for each in reader.field_descriptors["type_id"]]
    size, page = path.stat().st_size / 1e6, reader.page_size >> 20
    print(f"{path}: {reader.num_samples:,} samples, {size:,.1f} MB, pages of {page} MiB")
    with contextlib.suppress(OSError, ValueError, TypeError):
        print(describe_classes(json.loads(find_classes_file(path).read_bytes())))
    rows = [
        (field.name, name, _describe_size(field), _describe_values(field))
        for field, name in zip(fields, types, strict=True)
    ]
    print(f"\n{format_table(('field', 'type', 'size', 'holds'), rows)}\n")
    if verify:
        return _verify(storage, [_find_reader(*each) for each in zip(fields, types, strict=True)])
    if is_damaged := any(each.extents is not None and each.extents.damage.any() for each in fields):
        print("Some samples have damaged metadata. --verify names them.")
    return not is_damaged


def describe_classes(classes: list[str]) -> str:
    shown = ", ".join(classes[:5]).encode(errors="backslashreplace").decode()
    return f"Classes ({len(classes):,}): {shown}{' and more' * (len(classes) > 5)}"


def _describe_size(field: StoredField) -> str:
    size = field.metadata.nbytes if field.extents is None else field.extents.sizes.sum()
    return f"{size / 1e6:,.1f} MB"


def _describe_range(values: np.ndarray) -> str:
    low, high = (
        f"{each:g}" if values.dtype.kind == "f" else each for each in (values.min(), values.max())
    )
    return f"{low}" if low == high else f"{low} to {high}"


def _describe_values(field: StoredField) -> str:
    metadata = field.metadata
    if field.holds_images:
        jpegs = np.count_nonzero(metadata["mode"] == JPEG)
        height, width = (_describe_range(metadata[side]) for side in ("height", "width"))
        return f"{jpegs:,} JPEG, {len(metadata) - jpegs:,} raw; height {height}, width {width}"
    if field.holds_bytes:
        return f"{_describe_range(metadata['size'])} bytes each"
    if field.extents is not None:
        return f"{field.handler.dtype} of shape {tuple(map(int, field.handler.shape))}"
    return f"{_describe_range(metadata)}, {len(np.unique(metadata)):,} distinct"


def _find_reader(field: StoredField, type_name: str) -> ReadFiles | None:
    """Bytes count as image files if one of the first samples is one."""
    if type_name == "JSONField":
        return ReadFiles(field, parse_json)
    for index in range(min(len(field.metadata), 16) if field.holds_bytes else 0):
        with contextlib.suppress(Exception):
            parse_image(None, field.read_bytes(index))
            return ReadFiles(field, partial(parse_image, None))
    return None


def _verify(storage: Storage, readers: list[ReadFiles | None]) -> bool:
    indices, damaged = np.arange(int(storage.reader.num_samples)), set()
    resources, fields = Resources(count_cores(), 0), list(storage.fields.values())
    prober = DatasetProber(resources, 1, storage, fields, list(filter(None, readers)), indices)
    with tqdm(total=len(indices), unit=" samples", disable=not sys.stderr.isatty()) as bar:
        for start in range(0, len(indices), _AT_ONCE):
            batch = indices[start : start + _AT_ONCE]
            for field in fields:
                for row, error in sorted(prober.find_damage(field, batch).items()):
                    damaged.add(start + row)
                    bar.write(error.problem)
            bar.update(len(batch))
    resources.close()
    print(f"Damaged samples: {len(damaged):,} of {len(indices):,}.")
    if damaged:
        print('Write the dataset again, or pass on_error="skip" to leave such samples out.')
    return not damaged
