"""Opens a dataset and validates what FFCV leaves unchecked, to prevent out-of-bounds reads."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ffcv.fields import BytesField, NDArrayField, RGBImageField
from ffcv.reader import Reader
from ffcv.types import ALLOC_TABLE_TYPE, CURRENT_VERSION, FieldDescType, HeaderType

from ffcv_bridge.utils.errors import DataError, PipelineError, describe_exception

MAX_PIXELS = 250_000_000  # The largest camera sensors have 200 million.
JPEG, RAW = 0, 1

_CUSTOM_FIELD = 255
_CHUNK_ROWS = 1 << 16  # Keeps temporary arrays small.
_CAUSES = (
    "",
    "its metadata does not point at data that belongs to it",
    "its metadata gives an unknown storage mode",
    "its metadata disagrees with the size of its data",
    f"it claims more than the limit of {MAX_PIXELS:,} pixels",
)


def refuse_file(path: str, cause: str) -> DataError:
    return DataError(
        f"{path} is not a valid .beton dataset: {cause}.", remedy="Write or copy it again."
    )


def open_reader(path: str, custom_fields: Mapping[str, Any]) -> Reader:
    header = _check_header(path)
    descriptors = np.fromfile(path, FieldDescType, header["num_fields"], offset=HeaderType.itemsize)
    for descriptor in descriptors[descriptors["type_id"] == _CUSTOM_FIELD]:
        name = descriptor["name"].tobytes().partition(b"\0")[0].decode(errors="replace")
        if name not in custom_fields:
            raise PipelineError(
                f"Field {name!r} of {path} has a custom type.",
                remedy=f"Pass its class, as in custom_fields={{{name!r}: MyField}}.",
                cli_remedy=f"Only `index` supports that, with --custom-field {name}=module:Class.",
            )
    try:
        reader = Reader(path, custom_fields)
    except Exception as error:
        cause = f"its fields cannot be read ({describe_exception(error)})"
        raise refuse_file(path, cause) from error
    if len(reader.handlers) != reader.num_fields:
        raise refuse_file(path, "two of its fields have the same name")
    arrays = [each for each in reader.handlers.values() if isinstance(each, NDArrayField)]
    if any(each.dtype.hasobject for each in arrays):
        raise refuse_file(path, "an array field claims to hold Python objects")
    if len(reader.metadata) != reader.num_samples:
        raise refuse_file(path, "its metadata is truncated")
    _check_allocations(path, reader)
    return reader


def _check_header(path: str) -> np.void:
    size = os.path.getsize(path)
    if size < HeaderType.itemsize:
        raise refuse_file(path, f"it has only {size} bytes" if size else "it is empty")
    header = np.fromfile(path, HeaderType, count=1)[0]
    version, fields, page_size, samples, table = (int(header[name]) for name in HeaderType.names)
    if version != CURRENT_VERSION or not fields or page_size.bit_count() != 1:
        raise refuse_file(path, f"it does not start with a header of version {CURRENT_VERSION}")
    if table > size or (size - table) % ALLOC_TABLE_TYPE.itemsize:
        raise refuse_file(path, f"it is truncated or padded, at {size:,} bytes")
    if HeaderType.itemsize + fields * FieldDescType.itemsize + samples > table:
        raise refuse_file(path, "its metadata does not fit, so writing may not have finished")
    if not samples:
        raise refuse_file(path, "it holds no samples")
    return header


def _check_allocations(path: str, reader: Reader) -> None:
    table, end, page_size = reader.alloc_table, reader.header["alloc_table_ptr"], reader.page_size
    pointers, sizes = table["ptr"], table["size"]
    is_valid = (
        (table["sample_id"] < reader.num_samples)
        & (sizes <= page_size)
        & (pointers <= end)
        & (pointers + sizes <= end)
        & (pointers % page_size + sizes <= page_size)
    ) | (sizes == 0) & (table["sample_id"] < reader.num_samples) & (pointers < 2 * end)
    if not is_valid.all() or (len(table) and page_size > end):
        raise refuse_file(path, "its allocation table points outside the file or its pages")


@dataclass(frozen=True)
class Extents:
    """The offset and size in the file of each sample of one field. Both are 0 if it is damaged."""

    pointers: np.ndarray
    sizes: np.ndarray
    damage: np.ndarray  # An index into `_CAUSES` for each sample. 0 means undamaged.

    def describe_damage(self, index: int) -> str:
        return _CAUSES[self.damage[index]]


def find_extents(reader: Reader, field: Any, metadata: np.ndarray) -> Extents | None:
    """Validate a field's metadata against the allocation table. None for other field formats."""
    if _is_stored_as(field, RGBImageField()):
        pointers = metadata["data_ptr"]
        sizes = _look_up_sizes(reader, pointers)
        pixels = metadata["height"].astype(np.int64) * metadata["width"]
        has_wrong_size = (pixels == 0) | ((metadata["mode"] == RAW) & (sizes != 3 * pixels))
        faults = [sizes == 0, metadata["mode"] > RAW, has_wrong_size, pixels > MAX_PIXELS]
    elif _is_stored_as(field, BytesField()):
        pointers, is_empty = metadata["ptr"], metadata["size"] == 0
        sizes = _look_up_sizes(reader, pointers)
        faults = [(sizes == 0) & ~is_empty, False, sizes.astype(np.uint64) != metadata["size"]]
    elif _is_stored_as(field, NDArrayField(np.dtype("u1"), (1,))):
        pointers = metadata
        sizes = _look_up_sizes(reader, pointers)
        faults = [
            sizes == 0,
            False,
            sizes != np.prod(field.shape, dtype=float) * field.dtype.itemsize,
        ]
    else:
        return None
    damage = np.select(faults, list(np.arange(1, len(faults) + 1, dtype=np.uint8)), np.uint8(0))
    sizes[damage > 0] = 0
    pointers = pointers.astype(np.int64)
    pointers[sizes == 0] = 0
    return Extents(pointers, sizes, damage)


def _is_stored_as(field: Any, builtin: Any) -> bool:
    """Whether `field` has the format of `builtin`. One that uses the same decoder must have it."""
    return (
        field.get_decoder_class() is builtin.get_decoder_class()
        and field.metadata_type == builtin.metadata_type
    )


def _look_up_sizes(reader: Reader, pointers: np.ndarray) -> np.ndarray:
    """Return the size of the allocation that each sample owns at its pointer, or 0 if none."""
    sizes = np.zeros(len(pointers), np.int64)
    for start in range(0, len(reader.alloc_table), _CHUNK_ROWS):
        rows = reader.alloc_table[start : start + _CHUNK_ROWS]
        is_own = (pointers[rows["sample_id"]] == rows["ptr"]) & (rows["size"] > 0)
        sizes[rows["sample_id"][is_own]] = rows["size"][is_own]
    return sizes
