"""Reads the marker segments of a JPEG, which describe its frame, its tables and its scans."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from PIL import Image

DHT = 0xC4
SOS = 0xDA
DRI = 0xDD
EOI = 0xD9
RST0 = 0xD0
FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB)
_CANDIDATE = re.compile(rb"\xff[\xc0-\xc4\xc9-\xcc\xda\xdb\xdd\xe0-\xef\xfe]")
_END_MARKER = re.compile(rb"\xff+\xd9")


class Segment(NamedTuple):
    marker: int
    start: int
    stop: int
    body: bytes


@dataclass(frozen=True)
class FrameHeader:
    marker: int
    bits: int
    height: int
    width: int
    sampling: dict[int, tuple[int, int]]  # Horizontal and vertical factors, by component ID.

    @property
    def is_progressive(self) -> bool:
        return self.marker & 3 == 2

    @property
    def is_lossless(self) -> bool:
        return self.marker & 3 == 3

    @property
    def is_arithmetic(self) -> bool:
        return bool(self.marker & 8)


def find_segment(content: bytes, position: int, is_header: bool) -> Segment | None:
    """Return the next well-formed segment, skipping stray bytes that only look like a marker.

    An end marker has no body to check, so it counts only if no stray bytes come before it.
    """
    if end := _END_MARKER.match(content, position):
        return Segment(EOI, end.end() - 2, end.end(), b"")
    for match in _CANDIDATE.finditer(content, position):
        start = match.start()
        marker = match[0][1]
        stop = start + 2 + max(int.from_bytes(content[start + 2 : start + 4]), 2)
        body = content[start + 4 : stop]
        is_plausible = is_header or content[stop : stop + 1] == b"\xff"
        if stop <= len(content) and _is_well_formed(marker, body, default=is_plausible):
            return Segment(marker, start, stop, body)
    return None


def _is_well_formed(marker: int, body: bytes, default: bool) -> bool:
    if marker == DHT:
        return sum(1 + len(table) for _, table in split_huffman_tables(body)) == len(body)
    if marker == SOS:
        return len(body) in (6, 8, 10, 12) and len(body) == 4 + 2 * body[0]
    if marker in FRAME_MARKERS:
        return len(body) > 6 and len(body) == 6 + 3 * body[5]
    return len(body) == 2 if marker == DRI else default


def list_header(content: bytes) -> Iterator[Segment]:
    """Yield the segments before the first scan."""
    position = 2
    while (segment := find_segment(content, position, True)) and segment.marker not in (SOS, EOI):
        yield segment
        position = segment.stop


def read_frame_header(content: bytes) -> FrameHeader | None:
    for segment in list_header(content) if content.startswith(b"\xff\xd8") else ():
        if segment.marker in FRAME_MARKERS:
            components = struct.iter_unpack("3B", segment.body[6:])
            sampling = {number: divmod(factors, 16) for number, factors, _ in components}
            bits, height, width = struct.unpack_from(">BHH", segment.body)
            return FrameHeader(segment.marker, bits, height, width, sampling)
    return None


def find_end_marker(content: bytes) -> int:
    """Return the offset of the end marker, or -1. Skips that of a thumbnail in the header."""
    header_size = max((segment.stop for segment in list_header(content)), default=0)
    return content.find(b"\xff\xd9", header_size)


def split_huffman_tables(body: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each table's number (plus 16 for AC), and its 16 counts followed by its symbols."""
    start = 0
    while start < len(body) and body[start] & 0xEC == 0:
        stop = start + 17 + sum(body[start + 1 : start + 17])
        if stop > min(len(body), start + 17 + 256):
            return
        yield body[start], body[start + 1 : stop]
        start = stop


def add_missing_huffman_tables(content: bytes) -> bytes:
    """Add the standard tables to a JPEG that has none, or FFCV would reuse the last image's."""
    header = list(list_header(content))
    if any(segment.marker == DHT for segment in header):
        return content
    segments = [
        struct.pack(">BBHB", 0xFF, DHT, len(table) + 3, number) + table
        for number, table in get_standard_huffman_tables().items()
    ]
    return b"".join([content[: header[-1].stop], *segments, content[header[-1].stop :]])


@cache
def get_standard_huffman_tables() -> dict[int, bytes]:
    """Return the tables that libjpeg writes by default, and that Motion JPEG frames omit."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG")
    bodies = [segment.body for segment in list_header(file.getvalue()) if segment.marker == DHT]
    return dict(split_huffman_tables(b"".join(bodies)))
