"""Names the values of a record as fields."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from PIL import Image

from ffcv_bridge.beton.reading.format import DESCRIPTOR
from ffcv_bridge.beton.writing.records import (
    Record,
    RecordError,
    Sample,
    looks_like_image_path,
    refuse,
)

_MAX_NAME_LENGTH = DESCRIPTOR["name"].itemsize


def check_field_names(names: Iterable[object]) -> list[str]:
    listed: list[str] = []
    for name in () if isinstance(names, str) else names:
        if not (isinstance(name, str) and name and name.isascii() and name.isprintable()):
            raise refuse(
                f"{name!r} cannot name a field, as FFCV allows only ASCII characters.",
                "Rename it, or choose the other fields with {fields}.",
            )
        listed.append(name)
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"The fields must be a list of distinct names, not {names!r}.")
    return listed


def shorten_field_names(names: Iterable[str]) -> list[str]:
    """Return the names as the file holds them. FFCV's writer cuts a long one in the same way."""
    shortened: dict[str, str] = {}
    for name in names:
        short = name[:_MAX_NAME_LENGTH]
        limit = f"FFCV keeps only {_MAX_NAME_LENGTH} characters of a field's name"
        if short in shortened:
            problem = f"{limit}, so {shortened[short]!r} and {name!r} would be alike."
            raise RecordError(problem, remedy="Rename one of them.")
        if short != name:
            warnings.warn(f"{limit}, so {name!r} is named {short!r}.", stacklevel=3)
        shortened[short] = name
    return list(shortened)


def name_values(sample: str, values: object, fields: Sequence[str] | None) -> Record:
    """Return the record for what a Dataset gave: a dict, a tuple of values or an image alone."""
    if isinstance(values, Mapping):
        return dict(values)
    parts = values if isinstance(values, list | tuple) else [values]
    if fields is None and len(parts) in (1, 2):
        second = parts[1] if len(parts) == 2 else 0
        return {"image": parts[0], _name_second(second): second}
    if fields is None or len(fields) != len(parts):
        raise RecordError(
            f"{sample} has {len(parts)} parts.", remedy="Give each part one name in fields=."
        )
    return dict(zip(fields, parts, strict=True))


def choose_fields(sample: Sample, fields: Sequence[str] | None, is_unlabelled: bool) -> Sample:
    """Return the sample with the values to store, in the order of their fields."""
    record = sample.record
    if not (fields or is_unlabelled) and record.keys() == {"image"}:
        record = record | {"label": 0}
    keys = fields or sorted(record, key=lambda key: key != "image")
    if missing := [key for key in keys if key not in record]:
        raise RecordError(
            f"{sample.name} has no {missing[0]!r}, only {list(record)}.",
            remedy="Choose fields that every record has.",
        )
    return replace(sample, record=_lift_arrays({key: record[key] for key in keys}))


def _name_second(value: object) -> str:
    shape = tuple(getattr(value, "shape", ()))
    is_picture = isinstance(value, Image.Image) or (len(shape) > 1 and set(shape) != {1})
    if is_picture or isinstance(value, os.PathLike | bytes) or looks_like_image_path(value):
        return "mask"
    return "target" if isinstance(value, Mapping | list | tuple) else "label"


def _lift_arrays(record: Record) -> Record:
    """Make each key of a dict with arrays or images a field. JSON would lose dtypes and shapes."""
    lifted: Record = {}
    for name, value in record.items():
        if not (isinstance(value, Mapping) and any(map(_needs_field, value.values()))):
            lifted[name] = value
            continue
        for key, item in value.items():
            is_taken = key != name and (key in record or key in lifted)
            lifted[f"{name}_{key}" if is_taken else key] = item
    return lifted


def _needs_field(value: object) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 0
