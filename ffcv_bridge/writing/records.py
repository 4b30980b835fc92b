"""What every source gives `write`, and the naming of a record's values as fields."""

import os
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ffcv.types import FieldDescType
from PIL import Image

from ffcv_bridge.errors import Error

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
_MAX_NAME_LENGTH = FieldDescType["name"].itemsize
SHARD_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")

Size = tuple[int, ...]  # Width and height.


class RecordError(Error, ValueError):
    """A record that does not fit the dataset's fields. `on_error` never skips it."""


class Text(str):
    """A string that its source knows to be text, so that it is never taken for a path."""


@dataclass(frozen=True)
class Sample:
    name: str  # For messages: a path, a table's row or an index.
    record: Any  # Or the exception that fetching it raised.
    stated_size: Size | None = None  # Of the image, according to its annotations.


@dataclass(frozen=True)
class Source:
    samples: Iterator[Sample]
    count: int | None = None
    classes: list[str] | None = None
    warnings: Sequence[str] = ()
    default_fields: Sequence[str] | None = None
    keeps_every_key: bool = False  # Otherwise a dict with `image` and `label` gives only those.
    class_field: str = "label"  # The field whose numbers `classes` names.


def fetch(name: str, read: Callable[..., Any], *arguments: Any) -> Sample:
    """Return the sample that `read` gives. Its exception is kept, for `on_error` to decide on."""
    try:
        return Sample(name, read(*arguments))
    except Exception as error:
        return Sample(name, error)


def compose_accents(name: str) -> str:
    """Return a class name in NFC. An accent may be a character of its own, as in macOS's paths."""
    return unicodedata.normalize("NFC", name)


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def looks_like_image_path(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Text) and has_image_suffix(value)


def check_field_names(names: Iterable[Any]) -> list[str]:
    listed = [] if isinstance(names, str) else list(names)
    for name in listed:
        is_text = isinstance(name, str) and name.isascii() and name.isprintable()
        if not (is_text and 0 < len(name) <= _MAX_NAME_LENGTH):
            raise RecordError(
                f"{name!r} cannot name a field: FFCV allows 1 to {_MAX_NAME_LENGTH} ASCII "
                "characters.",
                remedy="Rename it, or choose the other fields with fields=.",
                cli_remedy="Rename it, or choose the other fields with --field.",
            )
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"The fields must be a list of distinct names, not {names!r}.")
    return listed


def name_fields(source: Source, fields: Sequence[str] | None) -> Iterator[Sample]:
    """Yield the samples with their records as dicts from field name to value."""
    fields, has_warned = fields or source.default_fields, False
    for sample in source.samples:
        if isinstance(record := sample.record, Exception):
            yield sample
        elif not isinstance(record, Mapping):
            parts = record if isinstance(record, list | tuple) else [record]
            yield replace(sample, record=_name_parts(sample.name, parts, fields))
        elif fields:
            yield replace(sample, record=_choose_keys(sample, fields))
        elif source.keeps_every_key or not _is_classified(record):
            keys = sorted(record, key=lambda key: key != "image")
            yield replace(sample, record=_choose_keys(sample, keys))
        else:
            pair = {"image": record["image"], "label": record.get("label", 0)}
            if not has_warned and (extras := [key for key in record if key not in pair]):
                has_warned = True
                warnings.warn(
                    f"{sample.name} also has {extras}, but only 'image' and 'label' are stored. "
                    f"To choose, pass fields={[*pair, *extras]}, or --field for each.",
                    stacklevel=1,
                )
            yield replace(sample, record=pair)


def _is_classified(record: Mapping[str, Any]) -> bool:
    return "image" in record and ("label" in record or len(record) == 1)


def _choose_keys(sample: Sample, keys: Sequence[str]) -> dict[str, Any]:
    if missing := [key for key in keys if key not in sample.record]:
        raise RecordError(
            f"{sample.name} has no {missing[0]!r}, only {list(sample.record)}.",
            remedy="Choose fields that every record has.",
        )
    return {key: sample.record[key] for key in keys}


def _name_parts(name: str, parts: Sequence[Any], fields: Sequence[str] | None) -> dict[str, Any]:
    if fields is None and len(parts) in (1, 2):
        second = parts[1] if len(parts) == 2 else 0
        return {"image": parts[0], _name_second(second): second}
    if fields is None or len(fields) != len(parts):
        raise RecordError(
            f"{name} has {len(parts)} parts.", remedy="Give each part one name in fields=."
        )
    return dict(zip(fields, parts, strict=True))


def _name_second(value: Any) -> str:
    shape = tuple(getattr(value, "shape", ()))
    is_picture = isinstance(value, Image.Image) or (len(shape) > 1 and set(shape) != {1})
    if is_picture or isinstance(value, os.PathLike | bytes) or looks_like_image_path(value):
        return "mask"
    return "target" if isinstance(value, Mapping | list | tuple) else "label"
