"""Reads tar shards in WebDataset's convention: adjacent members that share a key are one sample."""

import io
import json
import lzma
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ffcv_bridge.errors import DataError, describe_exception
from ffcv_bridge.writing.records import Sample, Source, Text, fetch, has_image_suffix

_FIELD_NAMES = {"cls": "label", "txt": "caption"}
_MAX_PADDING = 1 << 20


class _Member(NamedTuple):
    key: str  # The path, up to the first dot of the file's name.
    extension: str  # The rest, such as "jpg" or "mask.png".
    content: bytes | None  # None for a link or a special file.


def open_shards(paths: Sequence[Path]) -> Source:
    return Source((it for path in paths for it in _list_samples(path)), keeps_every_key=True)


def _list_samples(path: Path) -> Iterator[Sample]:
    try:
        for key, members in groupby(_read_members(path), lambda member: member.key):
            yield fetch(f"Sample {key} of {path}", _parse_record, list(members))
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise DataError(
            f"{path} is not a complete tar file: {describe_exception(error)}.",
            remedy="Copy it again, or leave it out.",
        ) from error


def _read_members(path: Path) -> Iterator[_Member]:
    archive: Any
    with tarfile.open(path) as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()  # `tarfile` would keep every header.
            folder, slash, name = member.name.rpartition("/")
            stem, _, extension = name.partition(".")
            if stem and not member.isdir() and not _is_metadata(member.name):
                content = archive.extractfile(member).read() if member.isfile() else None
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
