"""What every source gives `write`: a stream of samples, and what is known about them."""

import os
import re
import stat
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVarTuple

from ffcv_bridge.utils.errors import Error

JPEG_SUFFIXES = {".jfif", ".jpe", ".jpeg", ".jpg"}
IMAGE_SUFFIXES = JPEG_SUFFIXES | {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jp2", ".pbm", ".pgm"),
    *(".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
SHARD_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
UNLABELLED = -1
MAX_EXACT_INTEGER = 1 << 53  # Of those that a float holds.

_SPELLINGS = {
    "classes": ("classes=", "--classes"),
    "exif": ("apply_exif=True", "--exif"),
    "fields": ("fields=", "--field"),
    "keep_original": ("keep_original=True", "--keep-original"),
    "max_side": ("max_side", "--max-side"),
    "no_exif": ("apply_exif=False", "--no-exif"),
    "skip": ('on_error="skip"', "--skip-unreadable"),
    "to_rgb": ("to_rgb=True", "--to-rgb"),
    "scale_invariant": ("scale_invariant=", "--scale-invariant"),
}
_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_OPTION = re.compile(rf"\{{({'|'.join(_SPELLINGS)})\}}")

Record = dict[str, object]  # A sample's values, by the names of their fields.
Size = tuple[int, ...]  # Width and height.
_Arguments = TypeVarTuple("_Arguments")


class RecordError(Error, ValueError):
    """A record that does not fit the dataset's fields. `on_error` never skips it."""


class SkippableError(RecordError):
    """A fault of one sample that has its own remedy. `on_error` may skip the sample."""


class Mismatch(Exception):
    """A value that its column cannot hold. The argument is the remedy, for `refuse`."""


def refuse(problem: str, remedy: str, kind: type[RecordError] = RecordError) -> RecordError:
    """Return an error whose remedy spells each option in braces for Python and for the command."""

    def spell(column: int) -> str:
        return _OPTION.sub(lambda match: _SPELLINGS[match[1]][column], remedy)

    return kind(problem, remedy=spell(0), cli_remedy=spell(1))


class Text(str):
    """A string that its source knows to be text, so that it is never taken for a path."""


@dataclass(frozen=True)
class Sample:
    name: str  # For messages: a path, a table's row or an index.
    record: Record
    stated_size: Size | None = None  # Of the image, according to the field `target`.


@dataclass(frozen=True)
class Unreadable:
    """A sample that could not be read. `on_error` decides whether that stops the run."""

    name: str
    error: Exception


class Split(NamedTuple):
    """Another part of the same data, as a source or as a written dataset."""

    path: Path
    classes: list[str]


@dataclass(frozen=True)
class Source:
    samples: Iterator[Sample | Unreadable]
    count: int | None = None
    classes: list[str] | None = None
    warnings: Sequence[str] = ()
    default_fields: Sequence[str] | None = None
    is_unlabelled: bool = False  # Otherwise an image alone gets a label of 0.
    class_field: str = "label"  # The field whose numbers `classes` names.
    train_split: Split | None = None  # The one that lies beside this source.
    has_fixed_numbers: bool = False  # Whether other splits have no say in the class numbers.
    class_error: Error | None = None  # Raised unless the caller confirms the classes.
    drops_alpha: bool = False  # Whether the library that defines the source converts to RGB.
    applies_exif: bool = False  # Whether that library turns the images upright.


def fetch(
    name: str, read: Callable[[*_Arguments], Record], *arguments: *_Arguments
) -> Sample | Unreadable:
    try:
        return Sample(name, read(*arguments))
    except Exception as error:
        return Unreadable(name, error)


def mark_skippable(path: Path, problem: str, remedy: str) -> Unreadable:
    return Unreadable(str(path), refuse(problem, remedy, SkippableError))


def compose_accents(name: str) -> str:
    """Return a name in NFC. An accent may be a character of its own, as in macOS's paths."""
    return unicodedata.normalize("NFC", name)


def normalize_class(name: str) -> str:
    """Return a class name without differences that are invisible, such as a line end."""
    return compose_accents(" ".join(_INVISIBLE.sub("", name).split()))


def sort_classes(names: set[str]) -> list[str]:
    """Sort alphabetically, or by value if all the names are whole numbers."""
    if all(name.isdecimal() for name in names):
        return sorted(sorted(names), key=int)
    return sorted(names)


def check_regular_file(path: str | os.PathLike[str]) -> None:
    """Reading a pipe or a device might never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(f"{path} is not a regular file")


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def looks_like_image_path(value: object) -> bool:
    return isinstance(value, str) and not isinstance(value, Text) and has_image_suffix(value)
