"""Reads tar shards in WebDataset's convention: adjacent members that share a key are one sample."""

import os
import reprlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ffcv_bridge.beton.reading.images import open_image
from ffcv_bridge.beton.writing.records import (
    IMAGE_SUFFIXES,
    JPEG_SUFFIXES,
    Record,
    RecordError,
    Sample,
    Source,
    Unreadable,
    fetch,
    refuse,
)
from ffcv_bridge.beton.writing.sources.archives import CONVENTION, Group, Members, read_groups
from ffcv_bridge.beton.writing.sources.members import parse_member

_FIELD_NAMES = {"class": "label", "cls": "label", "jsn": "json", "txt": "caption"}
_DOCUMENTS = ("readme", "license", "licence")
_SURVEYED_SAMPLES = 16  # So many decide which members a sample needs, as the first may lack one.
_UNPACKING = "Unpack it and write the folder. If these fields are meant, name each with {fields}."


class _Found(NamedTuple):
    """A sample, with its place in the shards."""

    path: Path
    key: str
    sample: Sample | Unreadable
    has_dots: bool = False  # Whether a member's name has more than one.


def open_shards(paths: Sequence[Path], fields: Sequence[str] | None, photo: str | None) -> Source:
    """`photo` is the extension of the members that are the field `image`, if it is known."""
    reader = _Reader(fields, photo and photo.lower().lstrip("."))
    found = chain.from_iterable(map(reader.read, paths))
    return Source(_check_samples(found, fields), is_unlabelled=True)


class _Reader:
    def __init__(self, fields: Sequence[str] | None, photo: str | None) -> None:
        self._fields = fields
        self._photo = photo
        self._choices: dict[tuple[str, ...], str] = {}  # Among several images' extensions.

    def read(self, path: Path) -> Iterator[_Found]:
        for group in read_groups(path, self._is_wanted):
            if isinstance(group, Unreadable):
                yield _Found(path, "", group)
            elif any(map(_is_image, group.members)) or not _is_document(group):
                name = f"Sample {group.key} of {path}"
                sample = fetch(name, self._parse_record, name, group.members)
                has_dots = any("." in extension for extension in group.members)
                yield _Found(path, group.key, sample, has_dots)

    def _is_wanted(self, extension: str) -> bool:
        return not self._fields or _is_image(extension) or _name_field(extension) in self._fields

    def _parse_record(self, sample: str, members: Members) -> Record:
        contents = {}
        for extension in sorted(filter(self._is_wanted, members)):
            if isinstance(content := members[extension], Exception):
                raise content
            contents[extension] = content
        photo = self._choose_photo(sample, contents)
        # Unread members are listed too, so that an error can say which fields there are.
        record: Record = dict.fromkeys(map(_name_field, members.keys() - contents.keys()))
        for extension, content in contents.items():
            name = "image" if extension == photo else _name_field(extension)
            if name in record:
                raise ValueError(f"it has two members for the field {name!r}. {CONVENTION}")
            record[name] = parse_member(extension.rpartition(".")[2], content)
        return record

    def _choose_photo(self, sample: str, contents: dict[str, bytes]) -> str | None:
        """Return the extension of the field `image`. Of several, a mask is lossless or grey."""
        if self._photo or "image" in map(_name_field, contents):
            return self._photo
        kinds = tuple(extension for extension in contents if f".{extension}" in IMAGE_SUFFIXES)
        if len(kinds) < 2:
            return next(iter(kinds), None)
        if kinds not in self._choices:
            colour = [kind for kind in kinds if open_image(contents[kind]).mode in ("RGB", "RGBA")]
            lossy = [kind for kind in colour or kinds if _is_lossy(kind, contents[kind])]
            has_grey_jpeg = any(f".{kind}" in JPEG_SUFFIXES for kind in set(kinds) - set(colour))
            likely = lossy or ([] if has_grey_jpeg else colour)
            if len(likely) != 1:
                raise refuse(
                    f"{sample} has several images, of which any may be the photo: {list(kinds)}.",
                    f"Name the photo's extension, as in --image-column {kinds[0]}.",
                )
            self._choices[kinds] = likely[0]
        return self._choices[kinds]


def _is_image(extension: str) -> bool:
    return f".{extension.rpartition('.')[2]}" in IMAGE_SUFFIXES


def _is_lossy(extension: str, content: bytes) -> bool:
    if extension == "webp":
        return b"VP8L" not in content[12:64]
    return f".{extension}" in JPEG_SUFFIXES or extension in ("avif", "heic", "heif")


def _is_document(group: Group) -> bool:
    return os.path.basename(group.key).lower() in _DOCUMENTS


def _name_field(extension: str) -> str:
    name, _, kind = extension.rpartition(".")
    return name or _FIELD_NAMES.get(kind, kind)


def _check_samples(
    found: Iterator[_Found], fields: Sequence[str] | None
) -> Iterator[Sample | Unreadable]:
    """Yield the samples. One that lacks a usual member, or one of `fields`, is unreadable."""
    head = list(islice(found, _SURVEYED_SAMPLES))
    readable = [current for current in head if isinstance(current.sample, Sample)]
    layouts = [sorted(sample.record) for _, _, sample, _ in head if isinstance(sample, Sample)]
    unlabelled = None  # The first sample, if all are images alone.
    if readable and not fields:
        fields = max(layouts, key=lambda layout: (layouts.count(layout), len(layout)))
        usual = readable[layouts.index(fields)]
        if "image" not in fields or len(fields) == 1:
            _check_convention(usual, fields, is_repeated=layouts.count(fields) > 1)
        unlabelled = usual if fields == ["image"] else None
    searched = None  # Each search reads a shard again, so there is one for each at most.
    for current in chain(head, found):
        path, key, sample, has_dots = current
        if isinstance(sample, Unreadable):
            yield sample
            continue
        if absent := [field for field in fields or () if field not in sample.record]:
            if path != searched:
                _check_adjacent(searched := path, key)
            problem = f"it has no {absent[0]!r}, only {reprlib.repr(list(sample.record))}"
            error = ValueError(f"{problem}. {CONVENTION}" if has_dots else problem)
            sample = Unreadable(sample.name, error)
        elif unlabelled:
            unlabelled = unlabelled if path == unlabelled.path else current
            if os.path.dirname(key) != os.path.dirname(unlabelled.key):
                raise refuse(
                    f"{path} has images alone, in folders that may be classes, as {key} and "
                    f"{unlabelled.key} do. A shard's folders are not stored.",
                    _UNPACKING,
                )
        yield sample


def _check_convention(found: _Found, fields: Sequence[str], is_repeated: bool) -> None:
    """Refuse an ordinary tar file with dots in its images' names, such as cat.0.jpg."""
    if found.has_dots and (not is_repeated or all(name[:1].isdigit() for name in fields)):
        problem = f"{found.sample.name} has only the fields {reprlib.repr(fields)}. {CONVENTION}"
        raise refuse(problem, _UNPACKING)
    _check_adjacent(found.path, found.key)


def _check_adjacent(path: Path, key: str) -> None:
    groups = read_groups(path, lambda _: False)
    if sum(isinstance(group, Group) and group.key == key for group in groups) > 1:
        raise RecordError(
            f"The files of sample {key} are not adjacent in {path}, as WebDataset's convention "
            "requires.",
            remedy="Pack them again with `tar --sort=name`.",
        )
