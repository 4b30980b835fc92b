"""How each field's values are stored. `reading/values.py` reads them back.

The first record chooses a column for each field. Class numbers, and whether arrays keep one shape,
are known only after the last record, so a column gives its metadata and its format at the end.
"""

import contextlib
import datetime
import io
import json
import math
import numbers
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.beton.reading.checks import JPEG, RAW
from ffcv_bridge.beton.reading.files import parse_array
from ffcv_bridge.beton.reading.format import FieldFormat, FieldType
from ffcv_bridge.beton.reading.images import is_image_file
from ffcv_bridge.beton.writing.encoding import Encoded, Encoder
from ffcv_bridge.beton.writing.indexing import JpegShape, find_jpeg_shape, make_entry
from ffcv_bridge.beton.writing.naming import check_field_names
from ffcv_bridge.beton.writing.records import (
    MAX_EXACT_INTEGER,
    UNLABELLED,
    Mismatch,
    Record,
    Sample,
    Text,
    check_regular_file,
    looks_like_image_path,
    normalize_class,
    refuse,
    sort_classes,
)
from ffcv_bridge.compiler.ir.samples import to_array
from ffcv_bridge.utils.errors import describe_exception

# Those that stock FFCV loads from an `NDArrayField`. It warns whenever it opens one of uint16.
_DENSE_DTYPES = list(map(np.dtype, ("?", "u1", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8")))


class Cell(NamedTuple):
    """One encoded value."""

    content: bytes = b""
    entry: bytes = b""  # For the index. A number has none, as it is stored in the metadata.
    note: Any = None  # What the column needs to make the metadata.
    image: Encoded | None = None


class Placed(NamedTuple):
    """A cell whose content is in the file."""

    pointer: int
    size: int
    entry: bytes
    note: Any


class Column(ABC):
    field: FieldFormat  # For the cells admitted so far.

    @abstractmethod
    def encode(self, value: object) -> Cell:
        """Runs on any thread. An exception other than `Mismatch` means an unreadable sample."""

    def admit(self, cell: Cell) -> Cell:
        """Take note of the next cell in the file, and return what to store for it."""
        return cell

    def resolve(self, placed: Placed) -> tuple[object, Placed]:
        """Return a cell's metadata and its allocation, once all cells have been admitted."""
        return (placed.pointer, placed.size), placed


class Photos(Column):
    field = FieldFormat(FieldType.RGBImageField)

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def encode(self, value: object) -> Cell:
        image = self._encoder.encode_photo(_read_file(value))
        width, height = image.size
        shape = None if image.is_raw else JpegShape(height, width, 3)
        entry = image.entry or make_entry(image.content, shape)
        return Cell(image.content, entry, (RAW if image.is_raw else JPEG, width, height), image)

    def resolve(self, placed: Placed) -> tuple[object, Placed]:
        return (*placed.note, placed.pointer), placed


class LosslessImages(Column):
    field = FieldFormat(FieldType.BytesField)

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def encode(self, value: object) -> Cell:
        if not isinstance(source := _read_file(value), Image.Image | bytes):
            raise Mismatch("Make it a PIL image or an image file, as in the first record.")
        image = self._encoder.encode_losslessly(source)
        return _hold(image.content)._replace(image=image)


class Bytes(Column):
    field = FieldFormat(FieldType.BytesField)

    def encode(self, value: object) -> Cell:
        if not isinstance(value, bytes):
            raise Mismatch("Make it bytes, as in the first record.")
        return _hold(value)


class Json(Column):
    field = FieldFormat(FieldType.JSONField)

    def encode(self, value: object) -> Cell:
        try:
            return _hold(json.dumps(value, default=_to_json).encode() + b"\0")
        except (TypeError, ValueError) as error:
            raise Mismatch(
                f"The first record made this a JSON field, and {error}. Give that value a field "
                "of its own, convert it, or choose the other fields with {fields}."
            ) from error


class FileNames(Json):
    """Text, as the first record named an image file that is not there."""

    def encode(self, value: object) -> Cell:
        if looks_like_image_path(value) and os.path.exists(str(value)):
            raise Mismatch(
                "The first record's file is missing, which made this a field of text. Fix that "
                "path, or pass each as a pathlib.Path."
            )
        return super().encode(value)


class Numbers(Column):
    """Integers, until a float is admitted. None becomes NaN."""

    field = FieldFormat(FieldType.IntField)

    def __init__(self, name: str) -> None:
        self._name = name
        self._largest = 0

    def encode(self, value: object) -> Cell:
        if (number := to_number(value)) is None and value is not None:
            raise Mismatch("Make it a number of at most 64 bits, as in the first record.")
        return Cell(note=number)

    def admit(self, cell: Cell) -> Cell:
        if isinstance(cell.note, int):
            self._largest = max(self._largest, abs(cell.note))
        else:
            self.field = FieldFormat(FieldType.FloatField)
        if self._largest > MAX_EXACT_INTEGER and self.field.type_id is FieldType.FloatField:
            raise refuse(
                f"The field {self._name!r} has floats or None, which would round {self._largest}.",
                "Make its values all integers, or all strings.",
            )
        return cell

    def resolve(self, placed: Placed) -> tuple[object, Placed]:
        return math.nan if placed.note is None else placed.note, placed._replace(entry=b"")


class NumbersAfterNone(Numbers):
    """Replaces a `Json` column that has had only None, whose contents stay in the file unused."""

    field = FieldFormat(FieldType.FloatField)

    def encode(self, value: object) -> Cell:
        # Other threads may still use the old column, and the file must not depend on their timing.
        return Json().encode(None) if value is None else super().encode(value)


class IntegerLabels(Numbers):
    def encode(self, value: object) -> Cell:
        if not isinstance(number := to_number(value), int):
            raise Mismatch("Labels must be all integers, all floats or all strings.")
        return Cell(note=number)


class ClassNames(Column):
    field = FieldFormat(FieldType.IntField)

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._numbers: dict[str, int] = {}

    def list_names(self) -> list[str]:
        return sort_classes(self._names - {""})

    def number_by(self, classes: list[str]) -> None:
        """Call this after the last cell, with a list that has all its names."""
        self._numbers = {normalize_class(name): number for number, name in enumerate(classes)}

    def encode(self, value: object) -> Cell:
        if not isinstance(value, str):
            raise Mismatch("Make it a class name, as in the first record.")
        return Cell(note=normalize_class(value))

    def admit(self, cell: Cell) -> Cell:
        self._names.add(cell.note)
        return cell

    def resolve(self, placed: Placed) -> tuple[object, Placed]:
        return self._numbers[placed.note] if placed.note else UNLABELLED, placed


class Arrays(Column):
    """Stores .npy files. If shape and dtype never vary, the field is their data without headers."""

    def __init__(self, first: object) -> None:
        array = _widen_half(to_numpy(first))
        self._layout = (array.dtype, array.shape)
        # FFCV cannot describe an empty axis.
        self._may_be_dense = array.size > 0 and array.dtype in _DENSE_DTYPES
        self.field = FieldFormat(FieldType.BytesField)
        if self._may_be_dense:
            self.field = FieldFormat(FieldType.NDArrayField, *self._layout)

    def encode(self, value: object) -> Cell:
        if not is_array(value) or (array := _widen_half(to_numpy(value))).dtype.hasobject:
            raise Mismatch("The field holds arrays. Make it an array that has no Python objects.")
        if not self._may_be_dense or (array.dtype, array.shape) != self._layout:
            return _hold(_pack(array))
        content = _save(np.ascontiguousarray(array))
        header_size = len(content) - array.nbytes
        return _hold(content)._replace(note=(header_size, make_entry(content[header_size:], None)))

    def admit(self, cell: Cell) -> Cell:
        if cell.note is None:
            self.field = FieldFormat(FieldType.BytesField)
        elif self.field.type_id is FieldType.BytesField:
            return _hold(_pack(parse_array(cell.content)))
        return cell

    def resolve(self, placed: Placed) -> tuple[object, Placed]:
        if self.field.type_id is FieldType.BytesField:
            return super().resolve(placed)
        header_size, entry = placed.note
        pointer = placed.pointer + header_size
        return pointer, Placed(pointer, placed.size - header_size, entry, None)


@contextlib.contextmanager
def name_faults(sample: Sample, name: str) -> Iterator[None]:
    """Make an exception say which of the sample's values it is about."""
    value = sample.record[name]
    try:
        yield
    except Mismatch as error:
        raise refuse(f"{sample.name} has {_describe(name, value)}.", str(error)) from error
    except Exception as error:
        path = f", {value}" if _is_path(value) and str(value) not in f"{sample.name}{error}" else ""
        if path or name != "image":
            error.add_note(f"The fault is in its {name}{path}.")
        raise


def _describe(name: str, value: object) -> str:
    if _is_path(value) and looks_like_image_path(str(value)):
        return f"the {name} {str(value)!r}"
    if isinstance(value, Image.Image | bytes) or getattr(value, "ndim", 0) > 1:
        return f"a value in {name!r} that does not fit"
    return f"the {name} {value!r:.60}"


def choose_columns(first: Sample, encoder: Encoder) -> dict[str, Column]:
    columns = {}
    for name in check_field_names(first.record.keys()):
        with name_faults(first, name):
            columns[name] = _choose_column(name, first.record, encoder)
    return columns


def decide_after_none(
    first: Sample, samples: Iterator[Sample], columns: dict[str, Column], encoder: Encoder
) -> Iterator[Sample]:
    """Yield the samples. A None in `first` made its field JSON, which a number may yet change."""
    undecided = [name for name, value in first.record.items() if value is None]
    for sample in samples:
        for name in [key for key in undecided if sample.record.get(key) is not None]:
            undecided.remove(name)
            with name_faults(sample, name):
                column = _choose_column(name, sample.record, encoder)
                if type(column) is Numbers:
                    columns[name] = NumbersAfterNone(name)
                elif not isinstance(column, Json):
                    raise Mismatch(
                        f"{first.name} has None there, which such a field cannot hold. Give that "
                        "sample a value, or leave it out."
                    )
        yield sample


def _choose_column(name: str, record: Record, encoder: Encoder) -> Column:
    value = record[name]
    if name == "image" and not encoder.keep_original:
        return Photos(encoder)
    if name == "label" and isinstance(value, str):
        return ClassNames()
    if name == "label" and (label := to_number(value)) is not None:
        return IntegerLabels(name) if isinstance(label, int) else Numbers(name)
    if is_array(value) and value.ndim:
        return Arrays(value)
    if to_number(value) is not None and not isinstance(value, bool | np.bool_):
        return Numbers(name)
    if _is_image(name, value):
        return LosslessImages(encoder)
    # A repeat of the image's own path says where the sample came from.
    image = record.get("image")
    own_path = Path(image) if _is_path(image) else None
    if looks_like_image_path(value) and Path(str(value)) != own_path:
        if os.path.exists(str(value)):
            return LosslessImages(encoder)
        warnings.warn(
            f"Field {name!r} is stored as text, as there is no file {value}. "
            "If it should hold images, fix the path.",
            stacklevel=1,
        )
        return FileNames()
    return Bytes() if isinstance(value, bytes) else Json()


def _is_image(name: str, value: object) -> bool:
    if name in ("image", "mask") and isinstance(value, str | bytes):
        return not isinstance(value, Text)
    if isinstance(value, bytes):
        return is_image_file(value)
    return isinstance(value, Image.Image | os.PathLike)


def is_array(value: object) -> TypeGuard[np.ndarray | torch.Tensor]:
    return isinstance(value, np.ndarray | torch.Tensor)


def to_numpy(value: object) -> np.ndarray:
    if np.ma.is_masked(value):
        raise Mismatch("An array field holds no mask. Replace the masked values, with filled().")
    try:
        return to_array(value)
    except TypeError as error:  # As for bfloat16, or a sparse tensor.
        raise Mismatch(
            f"NumPy cannot hold it ({describe_exception(error)}). Convert it, as with float()."
        ) from error


def _widen_half(array: np.ndarray) -> np.ndarray:
    """Stock FFCV hangs on a field of float16, which Numba lacks. float32 holds the same values."""
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike) and not isinstance(value, Text)


def _read_file(value: object) -> object:
    """Return the bytes of a path's file, or any other value as it is."""
    if not _is_path(value):
        return value
    check_regular_file(value)
    with open(value, "rb", buffering=0) as file:
        return file.readall()


def to_number(value: Any) -> float | None:
    value = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
    if isinstance(value, numbers.Integral) and -(1 << 63) <= int(value) < 1 << 63:
        return int(value)
    return value if isinstance(value, float) else None


def _to_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.number | np.bool_) or is_array(value):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"JSON cannot hold the type {type(value).__name__}")


def _hold(content: bytes) -> Cell:
    return Cell(content, make_entry(content, find_jpeg_shape(content)))


def _save(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _pack(array: np.ndarray) -> bytes:
    """Return a .npz file if that halves the size, as it does for masks, or else a .npy file."""
    np.savez_compressed(file := io.BytesIO(), array)
    return packed if 2 * len(packed := file.getvalue()) < array.nbytes else _save(array)
