"""The layout of a .beton file, which is version 2 of FFCV's format.

The file has a `HEADER`, a `DESCRIPTOR` for each field, a record of metadata for each sample, pages
of data, and a table with an `ALLOCATION` for each piece of that data. Numbers are little-endian.
Names are spelt as in FFCV, since custom decoders and orders use them.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, Self

import numpy as np

from ffcv_bridge.utils.ffcv_classes import name_ffcv_class

VERSION = 2
HEADER = np.dtype(
    [
        ("version", "<u2"),
        ("num_fields", "<u2"),
        ("page_size", "<u4"),
        ("num_samples", "<u8"),
        ("alloc_table_ptr", "<u8"),
    ]
)
DESCRIPTOR = np.dtype([("type_id", "u1"), ("name", "u1", 16), ("arguments", "u1", 1024)])
ALLOCATION = np.dtype([("sample_id", "<u8"), ("ptr", "<u8"), ("size", "<u8")])

# An array field's arguments: its shape padded with zeros, then NumPy's `dtype.descr` as JSON.
_ARRAY_ARGUMENTS = np.dtype([("shape", "<u8", 32), ("length", "<u8"), ("descr", "S760")])
_IMAGE = np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("data_ptr", "<u8")])
_BYTES = np.dtype([("ptr", "<u8"), ("size", "<u8")])


class FieldType(IntEnum):
    """The `type_id` of each of FFCV's field classes."""

    FloatField = 0
    IntField = 1
    RGBImageField = 2
    BytesField = 3
    NDArrayField = 4
    JSONField = 5
    TorchTensorField = 6
    Custom = 255


ARRAY_TYPES = FieldType.NDArrayField, FieldType.TorchTensorField
# The type of a sample's metadata, and the name of FFCV's default decoder.
_LAYOUTS: dict[FieldType, tuple[np.dtype, str]] = {
    FieldType.FloatField: (np.dtype("<f8"), "FloatDecoder"),
    FieldType.IntField: (np.dtype("<i8"), "IntDecoder"),
    FieldType.RGBImageField: (_IMAGE, "SimpleRGBImageDecoder"),
    FieldType.BytesField: (_BYTES, "BytesDecoder"),
    FieldType.NDArrayField: (np.dtype("<u8"), "NDArrayDecoder"),
    FieldType.JSONField: (_BYTES, "BytesDecoder"),
    FieldType.TorchTensorField: (np.dtype("<u8"), "NDArrayDecoder"),
}


class CustomField(Protocol):
    """The parts of FFCV's `Field` that reading needs."""

    metadata_type: np.dtype

    @staticmethod
    def from_binary(arguments: np.ndarray) -> "CustomField": ...

    def get_decoder_class(self) -> type: ...


@dataclass(frozen=True)
class FieldFormat:
    """How one field is stored. Only an array field has a `dtype` and a `shape`."""

    type_id: FieldType
    dtype: np.dtype = np.dtype(np.uint8)  # noqa: RUF009 (a dtype is immutable)
    shape: tuple[int, ...] = ()
    custom: CustomField | None = None

    @classmethod
    def from_descriptor(cls, descriptor: np.void, custom_class: type[CustomField] | None) -> Self:
        type_id = FieldType(descriptor["type_id"])
        if custom_class is not None:
            custom = custom_class.from_binary(descriptor["arguments"])
            shape = getattr(custom, "shape", ())
            return cls(type_id, getattr(custom, "dtype", cls.dtype), shape, custom)
        if type_id not in ARRAY_TYPES:
            return cls(type_id)
        padded, length, descr = descriptor["arguments"].view(_ARRAY_ARGUMENTS)[0]
        (element,) = json.loads(descr[:length])
        dtype = np.dtype([tuple(element)])[0]
        if not padded.any():
            raise ValueError("an array field has no shape")
        return cls(type_id, dtype, tuple(np.trim_zeros(padded, "b").tolist()))

    def to_descriptor(self, name: str) -> bytes:
        descriptor = np.zeros(1, DESCRIPTOR)
        descriptor["type_id"] = self.type_id
        descriptor["name"][0, : len(name)] = list(name.encode())
        if self.type_id in ARRAY_TYPES:
            descr = json.dumps(self.dtype.descr)
            padded = np.pad(self.shape, (0, 32 - len(self.shape)))
            descriptor["arguments"][0].view(_ARRAY_ARGUMENTS)[0] = padded, len(descr), descr
        return descriptor.tobytes()

    @property
    def metadata_type(self) -> np.dtype:
        return _LAYOUTS[self.type_id][0] if self.custom is None else self.custom.metadata_type

    @property
    def decoder_name(self) -> str | None:
        """The name of the default decoder, if that is one of FFCV's."""
        if self.custom is None:
            return _LAYOUTS[self.type_id][1]
        return name_ffcv_class(self.custom.get_decoder_class())

    def is_stored_as(self, builtin: FieldType) -> bool:
        """A custom field that uses a built-in type's decoder must have that type's layout."""
        return (self.metadata_type, self.decoder_name) == _LAYOUTS[builtin]


def find_record_type(formats: Iterable[FieldFormat]) -> np.dtype:
    """Return the type of one sample's metadata, whose members are `f0`, `f1` and so on."""
    return np.dtype([("", format.metadata_type) for format in formats], align=True)
