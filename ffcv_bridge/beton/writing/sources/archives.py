"""Reads the members of a tar file in one pass, a sample at a time, with bounded memory."""

import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from ffcv_bridge.beton.writing.records import RecordError, Unreadable, mark_skippable, refuse
from ffcv_bridge.utils.errors import describe_exception

CONVENTION = (
    "In WebDataset's convention, files whose names agree up to the first dot are one sample, such "
    "as 0001.jpg and its label 0001.cls."
)
_MAX_PADDING = 1 << 20
_MAX_SAMPLE_BYTES = 1 << 28
_MAX_MEMBERS = 1024  # Of one sample.
_USUAL_MEMBERS = 16

Members = dict[str, bytes | Exception]  # By all that follows the first dot, without any ".gz".


class Group(NamedTuple):
    key: str  # The members' path, up to the first dot of the file's name.
    members: Members


def read_groups(path: Path, is_wanted: Callable[[str], bool]) -> Iterator[Group | Unreadable]:
    """Yield each run of members that share a key, with the contents of the wanted extensions.

    If the file is cut or damaged, yield an error before the last run, which may be incomplete.
    """
    group = None
    room = 0
    try:
        with tarfile.open(path) as archive:
            for member, key, extension in _list_members(archive):
                if not group or group.key != key:
                    if group:
                        yield group
                    group = Group(key, {})
                    room = _MAX_SAMPLE_BYTES
                name = extension.removesuffix(".gz")
                is_read = is_wanted(name)
                if len(group.members) == _MAX_MEMBERS or (is_read and member.size > room):
                    raise _refuse_large(path, member.name, group)
                content = _read(archive, member, room) if is_read else b""
                room -= len(content) if isinstance(content, bytes) else 0
                if room < 0:
                    raise _refuse_large(path, member.name, group)
                is_repeated = name in group.members
                group.members[name] = ValueError(f"it has two .{name}") if is_repeated else content
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        yield mark_skippable(
            path,
            f"{path} is not a complete tar file: {describe_exception(error)}. The rest of it "
            "cannot be read.",
            "Copy it again, or pass {skip} to keep the samples before the damage.",
        )
    if group:
        yield group


def _list_members(archive: tarfile.TarFile) -> Iterator[tuple[tarfile.TarInfo, str, str]]:
    while (member := archive.next()) is not None:
        vars(archive)["members"].clear()  # `tarfile` would keep every header.
        folder, slash, name = member.name.rpartition("/")
        stem, _, extension = name.partition(".")
        top = member.name.partition("/")[0]
        if stem and extension and not member.isdir() and not top[:2] == top[-2:] == "__":
            yield member, folder + slash + stem, extension.lower()
    file = cast(IO[bytes], archive.fileobj)
    file.seek(archive.offset)  # `tarfile` takes a damaged header for the end.
    if set(file.read(_MAX_PADDING)) != {0}:
        raise tarfile.ReadError(f"there is no header or end marker at byte {archive.offset:,}")


def _read(archive: tarfile.TarFile, member: tarfile.TarInfo, room: int) -> bytes | Exception:
    """Unpack a .gz member up to one byte more than there is `room` for."""
    if not member.isfile():
        return ValueError(f"{member.name} is a link or a special file")
    content = cast(IO[bytes], archive.extractfile(member)).read()
    if not member.name.lower().endswith(".gz"):
        return content
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(content)).read(room + 1)
    except (EOFError, OSError, zlib.error) as error:
        return error


def _refuse_large(path: Path, member: str, group: Group) -> RecordError:
    if len(group.members) > _USUAL_MEMBERS:
        problem = f"Over {len(group.members):,} files in {path} start with {group.key}."
        return refuse(f"{problem} {CONVENTION}", "Unpack it and write the folder.")
    return refuse(
        f"{member} in {path} makes its sample larger than {_MAX_SAMPLE_BYTES >> 20} MB.",
        "Remove it, or choose the other fields with {fields}.",
    )
