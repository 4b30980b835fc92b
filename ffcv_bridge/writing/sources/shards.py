"""Reads tar shards in WebDataset's convention: adjacent members that share a key are one sample."""

import io
import json
import lzma
import reprlib
import tarfile
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ffcv_bridge.errors import DataError, describe_exception
from ffcv_bridge.writing.records import RecordError, Sample, Source, Text, fetch, has_image_suffix

_FIELD_NAMES = {"cls": "label", "txt": "caption"}
_MAX_PADDING = 1 << 20
_DOCUMENTS = ("readme", "license", "licence")
_SURVEYED_SAMPLES = 16  # So many decide which members a sample needs, as the first may lack one.
_CONVENTION = (
    "In WebDataset's convention, files whose names agree up to the first dot are one sample, such "
    "as 0001.jpg and its label 0001.cls. For any other tar file, unpack it and write the folder."
)


class _Member(NamedTuple):
    key: str  # The path, up to the first dot of the file's name.
    extension: str  # The rest, such as "jpg" or "mask.png".
    content: bytes | None  # None for a link or a special file.


class _Found(NamedTuple):
    path: Path
    key: str
    sample: Sample


def open_shards(paths: Sequence[Path], fields: Sequence[str] | None) -> Source:
    found = (it for path in paths for it in _find_samples(path))
    return Source(_check_samples(found, fields), keeps_every_key=True)


def _check_samples(found: Iterator[_Found], fields: Sequence[str] | None) -> Iterator[Sample]:
    """Yield the samples. One that lacks a usual member, or one of `fields`, is unreadable."""
    head = list(islice(found, _SURVEYED_SAMPLES))
    readable = [it for it in head if isinstance(it.sample.record, dict)]
    if readable and not fields:
        layouts = [sorted(it.sample.record) for it in readable]
        fields = max(layouts, key=lambda it: (layouts.count(it), len(it)))
        _check_convention(readable[layouts.index(fields)], fields)
    searched = None  # Each search reads a shard again, so there is one for each at most.
    for path, key, sample in chain(head, found):
        record = sample.record
        if isinstance(record, dict) and (
            missing := [it for it in fields or () if it not in record]
        ):
            if path != searched:
                _check_adjacent(searched := path, key)
            error = ValueError(f"it has no {missing[0]!r}, only {list(record)}")
            yield replace(sample, record=error)
        else:
            yield sample


def _check_convention(found: _Found, fields: Sequence[str]) -> None:
    """Report the signs of an ordinary tar file: dots within the images' names, or no labels."""
    if "image" in fields and len(fields) > 1:
        return
    problem = f"{found.sample.name} has only the fields {reprlib.repr(fields)}. {_CONVENTION}"
    remedy = "If these fields are intended, name each with --field."
    if all(name[:1].isdigit() for name in fields):  # As from cat.0.jpg and cat.1.jpg.
        raise RecordError(problem, remedy=remedy)
    _check_adjacent(found.path, found.key)
    warnings.warn(f"{problem} {remedy}", stacklevel=1)


def _check_adjacent(path: Path, key: str) -> None:
    runs = groupby(member.key for member in _read_members(path, reads_contents=False))
    if sum(each == key for each, _ in runs) > 1:
        raise RecordError(
            f"The files of sample {key} are not adjacent in {path}, as WebDataset's convention "
            "requires.",
            remedy="Pack them again with `tar --sort=name`.",
        )


def _find_samples(path: Path) -> Iterator[_Found]:
    for key, run in groupby(_read_members(path), lambda member: member.key):
        members = list(run)
        has_image = any(has_image_suffix(f"{key}.{it.extension}") for it in members)
        if has_image or Path(key).name.lower() not in _DOCUMENTS:
            yield _Found(path, key, fetch(f"Sample {key} of {path}", _parse_record, members))


def _read_members(path: Path, reads_contents: bool = True) -> Iterator[_Member]:
    try:
        with tarfile.open(path) as archive:
            yield from _walk(archive, reads_contents)
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise DataError(
            f"{path} is not a complete tar file: {describe_exception(error)}.",
            remedy="Copy it again, or leave it out.",
        ) from error


def _walk(archive: Any, reads_contents: bool) -> Iterator[_Member]:
    while (member := archive.next()) is not None:
        archive.members.clear()  # `tarfile` would keep every header.
        folder, slash, name = member.name.rpartition("/")
        stem, _, extension = name.partition(".")
        if stem and not member.isdir() and not _is_metadata(member.name):
            is_read = reads_contents and member.isfile()
            content = archive.extractfile(member).read() if is_read else None
            yield _Member(folder + slash + stem, extension.lower(), content)
    archive.fileobj.seek(archive.offset)  # `tarfile` takes a damaged header for the end.
    if set(archive.fileobj.read(_MAX_PADDING)) != {0}:
        raise tarfile.ReadError(f"there is no header or end marker at byte {archive.offset:,}")


def _is_metadata(name: str) -> bool:
    top = name.partition("/")[0]
    return "." not in name.rpartition("/")[2] or (top.startswith("__") and top.endswith("__"))


def _parse_record(members: list[_Member]) -> dict[str, Any]:
    record = {}
    # Of two images without a name, such as .jpg and .png, the first in the alphabet is `image`.
    for key, extension, content in sorted(members, key=lambda member: member.extension):
        name, _, kind = extension.rpartition(".")
        if not name:
            is_image = has_image_suffix(f"{key}.{kind}") and "image" not in record
            name = "image" if is_image else _FIELD_NAMES.get(kind, kind)
        if content is None:
            raise ValueError(f"{key}.{extension} is a link or a special file")
        if name in record:
            raise ValueError(f"it has two members for the field {name!r}")
        value = _parse(kind, content)
        record[name] = Text(value) if isinstance(value, str) else value
    return record


def _parse(kind: str, content: bytes) -> Any:
    match kind:
        case "cls":
            return int(content)
        case "txt":
            return content.decode("utf-8-sig")
        case "json":
            return json.loads(content)
        case "npy":
            return np.load(io.BytesIO(content))
    return content
