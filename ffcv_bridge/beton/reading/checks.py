"""Reads a dataset's tables and validates them, to prevent out-of-bounds reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ffcv_bridge.beton.reading.format import (
    ALLOCATION,
    DESCRIPTOR,
    HEADER,
    VERSION,
    CustomField,
    FieldFormat,
    FieldType,
    find_record_type,
)
from ffcv_bridge.compiler.ir.samples import MAX_PIXELS
from ffcv_bridge.utils.errors import DataError, PipelineError, describe_exception

JPEG = 0
RAW = 1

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


class Reader:
    """A dataset's validated, read-only tables, under the names that FFCV's `Reader` gives them.

    `read_table(dtype, offset, count)` reads from the file, which has `size` bytes.
    """

    def __init__(
        self,
        path: str,
        size: int,
        read_table: Callable[[np.dtype, int, int], np.ndarray],
        custom_fields: Mapping[str, type[CustomField]],
    ) -> None:
        if size < HEADER.itemsize:
            raise refuse_file(path, f"it has only {size} bytes" if size else "it is empty")
        self.file_name = path
        self.header = read_table(HEADER, 0, 1)[0]
        self.num_samples = self.header["num_samples"]
        self.num_fields = self.header["num_fields"]
        self.page_size = self.header["page_size"]
        version, fields, page_size, samples, table = self.header.tolist()
        records = HEADER.itemsize + fields * DESCRIPTOR.itemsize
        if version != VERSION or not fields or page_size.bit_count() != 1:
            raise refuse_file(path, f"it does not start with a header of version {VERSION}")
        if table > size or (size - table) % ALLOCATION.itemsize:
            raise refuse_file(path, f"it is truncated or padded, at {size:,} bytes")
        if records + samples > table:
            raise refuse_file(path, "its metadata does not fit, so writing may not have finished")
        if not samples:
            raise refuse_file(path, "it holds no samples")

        self.field_descriptors = read_table(DESCRIPTOR, HEADER.itemsize, fields)
        self.formats = dict(_read_field(path, row, custom_fields) for row in self.field_descriptors)
        self.field_names = list(self.formats)
        if len(self.formats) != fields:
            raise refuse_file(path, "two of its fields have the same name")

        self.metadata_type = find_record_type(self.formats.values())
        if records + samples * self.metadata_type.itemsize > size:
            raise refuse_file(path, "its metadata is truncated")
        self.metadata = read_table(self.metadata_type, records, samples)

        self.alloc_table = read_table(ALLOCATION, table, (size - table) // ALLOCATION.itemsize)
        if not _are_valid(self.alloc_table, samples, page_size, end=table):
            raise refuse_file(path, "its allocation table points outside the file or its pages")


def _read_field(
    path: str, descriptor: np.void, custom_fields: Mapping[str, type[CustomField]]
) -> tuple[str, FieldFormat]:
    name = descriptor["name"].tobytes().partition(b"\0")[0].decode(errors="replace")
    if descriptor["type_id"] == FieldType.Custom and name not in custom_fields:
        raise PipelineError(
            f"Field {name!r} of {path} has a custom type.",
            remedy=f"Pass its class, as in custom_fields={{{name!r}: MyField}}.",
            cli_remedy=f"Only `index` supports that, with --custom-field {name}=module:Class.",
        )
    try:
        descriptor["name"].tobytes().decode("ascii")
        format = FieldFormat.from_descriptor(descriptor, custom_fields.get(name))
    except Exception as error:
        cause = f"its fields cannot be read ({describe_exception(error)})"
        raise refuse_file(path, cause) from error
    if getattr(format.dtype, "hasobject", False):
        raise refuse_file(path, "an array field claims to hold Python objects")
    return name, format


def _are_valid(allocations: np.ndarray, samples: int, page_size: int, end: int) -> bool:
    """Whether each allocation belongs to a sample, and lies within one page and before `end`."""
    pointers = allocations["ptr"]
    sizes = allocations["size"]
    is_inside = (sizes <= page_size) & (pointers <= end)  # So the sums below do not overflow.
    is_inside &= (pointers + sizes <= end) & (pointers % page_size + sizes <= page_size)
    is_empty = (sizes == 0) & (pointers < 2 * end)
    is_valid = (is_inside | is_empty) & (allocations["sample_id"] < samples)
    return not len(allocations) or (page_size <= end and bool(is_valid.all()))


@dataclass(frozen=True)
class Extents:
    """The offset and size in the file of each sample of one field. Both are 0 if it is damaged."""

    pointers: np.ndarray
    sizes: np.ndarray
    damage: np.ndarray  # An index into `_CAUSES` for each sample. 0 means undamaged.

    def describe_damage(self, index: int) -> str:
        return _CAUSES[self.damage[index]]


def find_extents(reader: Reader, field: FieldFormat, metadata: np.ndarray) -> Extents | None:
    """Validate a field's metadata against the allocation table. None for other field formats."""
    if field.is_stored_as(FieldType.RGBImageField):
        pointers = metadata["data_ptr"]
        sizes = _look_up_sizes(reader, pointers)
        pixels = metadata["height"].astype(np.int64) * metadata["width"]
        has_wrong_size = (pixels == 0) | ((metadata["mode"] == RAW) & (sizes != 3 * pixels))
        faults = [sizes == 0, metadata["mode"] > RAW, has_wrong_size, pixels > MAX_PIXELS]
    elif field.is_stored_as(FieldType.BytesField):
        pointers = metadata["ptr"]
        is_empty = metadata["size"] == 0
        sizes = _look_up_sizes(reader, pointers)
        faults = [(sizes == 0) & ~is_empty, False, sizes.astype(np.uint64) != metadata["size"]]
    elif field.is_stored_as(FieldType.NDArrayField):
        pointers = metadata
        sizes = _look_up_sizes(reader, pointers)
        expected = np.prod(field.shape, dtype=float) * field.dtype.itemsize
        faults = [sizes == 0, False, sizes != expected]
    else:
        return None
    # `faults` follows the order of `_CAUSES`, and a sample's first fault counts.
    damage = np.select(faults, list(np.arange(1, len(faults) + 1, dtype=np.uint8)), np.uint8(0))
    sizes[damage > 0] = 0
    pointers = pointers.astype(np.int64)
    pointers[sizes == 0] = 0
    return Extents(pointers, sizes, damage)


def _look_up_sizes(reader: Reader, pointers: np.ndarray) -> np.ndarray:
    """Return the size of the allocation that each sample owns at its pointer, or 0 if none."""
    sizes = np.zeros(len(pointers), np.int64)
    for start in range(0, len(reader.alloc_table), _CHUNK_ROWS):
        rows = reader.alloc_table[start : start + _CHUNK_ROWS]
        is_own = (pointers[rows["sample_id"]] == rows["ptr"]) & (rows["size"] > 0)
        sizes[rows["sample_id"][is_own]] = rows["size"][is_own]
    return sizes
