"""Removes stray bytes from a JPEG, and distinguishes them from the effects of damage.

Cameras and editors leave unused bytes before a marker. Damage can look the same to libjpeg: the
decoder loses synchronisation, counts too many blocks, and finishes before the data does. So bytes
that are left over count as stray only if the file shows none of these signs:

- A code that no encoder writes, anywhere in the file.
- The bytes decode as further MCUs that end exactly at the marker. Huffman decoders regain
  synchronisation, so after damage these are the true last MCUs.
- The bits that pad the last byte before them are not ones, as they are in the rest of the file.
- They continue a run of one value that began within the decoded data, as in a zeroed sector.
"""

import math
import re
from functools import lru_cache

import numpy as np

from ffcv_bridge.compiler.kernels.jpeg import huffman, markers
from ffcv_bridge.compiler.kernels.jpeg.huffman import BIT_COUNT, BLOCK, FAULTS, POSITION
from ffcv_bridge.compiler.kernels.jpeg.markers import FrameHeader
from ffcv_bridge.compiler.kernels.vm.jit import call_function

_END_OF_DATA = re.compile(rb"\xff(?!\x00)|\Z")
_MARKER_AFTER_DATA = re.compile(rb"\xff+[\xc4\xd0-\xd7\xd9\xda]|\Z")
_NEXT_INTERVAL = re.compile(rb"\xff+[\xd0-\xd7](?:[^\xff]|\xff\x00)")
_MIN_RUN = 3  # This many equal bytes at the end of the decoded data count as overwritten.

_TOO_SHORT = "Corrupt JPEG data: it ends before the image is complete"
_TOO_LONG = "Corrupt JPEG data: the image is complete before its pixel data ends"
_INVALID = "Corrupt JPEG data: it has invalid Huffman codes"
_BAD_HEADER = "Corrupt JPEG data: the header of a scan is invalid"


def remove_stray_bytes(content: bytes, frame: FrameHeader) -> bytes:
    """Return a Huffman-coded JPEG without its stray bytes, and with an end marker.

    Raises:
        ValueError: Its pixel data is damaged or incomplete.
    """
    return _Cleaner(content, frame).run()


class _Cleaner:
    """Copies a JPEG without its stray bytes, recording any signs of damage along the way."""

    def __init__(self, content: bytes, frame: FrameHeader) -> None:
        self._content = content
        self._frame = frame
        self._parts = [content[:2]]
        self._position = 2
        self._progress = _Progress(frame)
        self._faults = 0
        # Whether each restart interval is padded with ones, split by whether it has leftover bytes.
        self._padding: set[bool] = set()
        self._padding_before_leftovers: set[bool] = set()

    def run(self) -> bytes:
        self._copy_scans()
        if (end := self._content.find(b"\xff\xd9", self._position)) >= 0:
            self._copy(end, len(self._content))
        else:
            self._parts.append(b"\xff\xd9")
        if (clean := b"".join(self._parts)) == self._content:
            return self._content
        if self._faults:
            raise ValueError(_INVALID)
        if not self._progress.is_complete():  # A scan that lost its marker is not stray bytes.
            raise ValueError(_TOO_SHORT)
        if self._padding == {True} and False in self._padding_before_leftovers:
            raise ValueError(_TOO_LONG)
        return clean

    def _copy(self, start: int, stop: int) -> None:
        """Copy `start:stop`. Drop any gap before it, unless that is 0xFF fill, which is legal."""
        is_fill = not self._content[self._position : start].strip(b"\xff")
        self._parts.append(self._content[self._position if is_fill else start : stop])
        self._position = stop

    def _copy_scans(self) -> None:
        tables = dict(markers.get_standard_huffman_tables())
        interval = 0
        is_header = True
        while not self._progress.is_complete():
            segment = markers.find_segment(self._content, self._position, is_header)
            if segment is None:
                raise ValueError(_TOO_SHORT)
            if segment.marker == markers.EOI:
                return
            self._copy(segment.start, segment.stop)
            if segment.marker == markers.DHT:
                tables.update(markers.split_huffman_tables(segment.body))
            elif segment.marker == markers.DRI:
                interval = int.from_bytes(segment.body)
            elif segment.marker == markers.SOS:
                self._copy_scan(_Scan(segment.body, self._frame, tables, self._progress), interval)
                is_header = False

    def _copy_scan(self, scan: "_Scan", interval: int) -> None:
        starts = range(0, scan.mcus, interval or scan.mcus)
        for number, start in enumerate(starts):
            if number:
                restart = bytes([0xFF, markers.RST0 + (number - 1) % 8])
                if (found := self._content.find(restart, self._position)) < 0:
                    raise ValueError(_TOO_SHORT)
                self._copy(found, found + 2)
            self._copy_interval(scan, min(start + starts.step, scan.mcus))
        if interval and _NEXT_INTERVAL.match(self._content, self._position):
            raise ValueError(_TOO_LONG)

    def _copy_interval(self, scan: "_Scan", stop_mcu: int) -> None:
        end = _END_OF_DATA.search(self._content, self._position)
        assert end is not None
        data = self._content[self._position : end.start()].replace(b"\xff\x00", b"\xff")
        bits, faults = scan.walk(data, stop_mcu)
        size = math.ceil(bits / 8)
        if size > len(data):
            raise ValueError(_TOO_SHORT)
        self._faults += faults
        is_padded = _ends_in_ones(data[size - 1], -bits % 8)
        if leftover := data[size:]:
            # Progressive and lossless MCUs are so short that random bytes often decode as MCUs.
            has_long_mcus = not (self._frame.is_progressive or self._frame.is_lossless)
            is_at_marker = _MARKER_AFTER_DATA.match(self._content, end.start())
            may_continue = has_long_mcus and any(leftover) and is_at_marker
            if data.endswith(leftover[:1] * _MIN_RUN, 0, size) or (
                may_continue and scan.continues_to_end(data, allow_faults=not is_padded)
            ):
                raise ValueError(_TOO_LONG)
            self._padding_before_leftovers.add(is_padded)
        elif bits % 8:
            self._padding.add(is_padded)
        self._copy(self._position, self._position + size + data.count(0xFF, 0, size))


class _Progress:
    """Tracks which bits of each component's coefficients the scans so far have supplied."""

    def __init__(self, frame: FrameHeader) -> None:
        self._missing_bits = {component: np.full(64, -1) for component in frame.sampling}
        self.nonzero: dict[int, np.ndarray] = {}  # See `huffman.walk_blocks`.

    def add(self, component: int, first: int, last: int, high_bit: int, low_bit: int) -> None:
        band = self._missing_bits[component][first : last + 1]
        if not first <= last < 64 or (band != (high_bit or -1)).any():
            raise ValueError(_BAD_HEADER)
        band[:] = low_bit

    def is_complete(self) -> bool:
        return not any(bits.any() for bits in self._missing_bits.values())


class _Scan:
    """One pass over the image: all of a baseline JPEG's data, or a part of a progressive one's."""

    def __init__(
        self, header: bytes, frame: FrameHeader, tables: dict[int, bytes], progress: _Progress
    ) -> None:
        components = header[1:-3:2]
        selectors = header[2:-3:2]
        # The band of coefficients and the range of their bits that the scan holds.
        first, last, bits = header[-3:] if frame.is_progressive else (0, 63, 0)
        high_bit, low_bit = divmod(bits, 16)
        if not set(components) <= set(frame.sampling) or (first and len(components) > 1):
            raise ValueError(_BAD_HEADER)
        for component in components:
            progress.add(component, first, last, high_bit, low_bit)
        self.mcus, blocks = _count_blocks(frame, components)
        self._tables = [  # For each component, those of the DC and of the AC codes.
            (_build_table(tables.get(dc)), _build_table(tables.get(16 + ac)))
            for dc, ac in (divmod(selector, 16) for selector in selectors)
        ]
        addresses = [[table.ctypes.data for table in pair] for pair in self._tables]
        self._layout = np.repeat(addresses, blocks, axis=0)
        self._nonzero = None
        if first:
            self._nonzero = progress.nonzero.setdefault(components[0], np.zeros(self.mcus, "i8"))
        last = 0 if frame.is_lossless else last  # Lossless samples are coded like DC values.
        self._cursor = np.zeros(huffman.CURSOR_SIZE, np.int64)
        self._cursor[huffman.FIRST :] = first, last, high_bit > 0, len(self._layout)

    def walk(self, data: bytes, stop_mcu: int) -> tuple[int, int]:
        """Decode the next restart interval. Return the numbers of bits used and of bad codes."""
        self._cursor[[POSITION, FAULTS, BIT_COUNT]] = 0, 0, 8 * len(data)
        self._advance(_add_guard(data), self._cursor, stop_mcu, self._nonzero)
        return int(self._cursor[POSITION]), int(self._cursor[FAULTS])

    def continues_to_end(self, data: bytes, allow_faults: bool) -> bool:
        """Whether the bits left by the last `walk` decode as whole MCUs, padded with ones."""
        guarded = _add_guard(data)
        cursor = self._cursor.copy()
        while cursor[POSITION] < cursor[BIT_COUNT]:
            self._advance(guarded, cursor, int(cursor[BLOCK]) // len(self._layout) + 1, None)
            if cursor[FAULTS] and not allow_faults:
                return False
            rest = int(cursor[BIT_COUNT] - cursor[POSITION])
            if 0 <= rest < 8 and _ends_in_ones(data[-1], rest):
                return True
        return False

    def _advance(
        self, data: np.ndarray, cursor: np.ndarray, stop_mcu: int, nonzero: np.ndarray | None
    ) -> None:
        call_function(
            huffman.walk_blocks,
            data.ctypes.data,
            cursor.ctypes.data,
            stop_mcu * len(self._layout),
            self._layout.ctypes.data,
            0 if nonzero is None else nonzero.ctypes.data,
        )


def _add_guard(data: bytes) -> np.ndarray:
    return np.frombuffer(data + bytes(huffman.GUARD_BYTES), np.uint8)


def _ends_in_ones(byte: int, count: int) -> bool:
    return (byte + 1) % (1 << count) == 0


@lru_cache(16)
def _build_table(definition: bytes | None) -> np.ndarray:
    """See `huffman.TABLE_BITS`. JPEG's codes are canonical, so they fill the table in order."""
    values = np.frombuffer(definition or bytes(16), np.uint8).astype(np.int64)
    lengths = np.repeat(np.arange(1, 17), values[:16])
    symbols = values[16:]
    spans = 1 << (huffman.TABLE_BITS - lengths)
    table = np.zeros(1 << huffman.TABLE_BITS, np.uint16)
    if spans.sum() > len(table):
        raise ValueError(_INVALID)
    table[: spans.sum()] = np.repeat((lengths << 8 | symbols).astype(np.uint16), spans)
    return table


def _count_blocks(frame: FrameHeader, components: bytes) -> tuple[int, list[int]]:
    """Return a scan's number of MCUs, and how many blocks each component has in one of them."""
    factors = [frame.sampling[component] for component in components]
    if not all(1 <= factor <= 4 for pair in frame.sampling.values() for factor in pair):
        raise ValueError(_BAD_HEADER)
    side = 1 if frame.is_lossless else 8
    max_across, max_down = map(max, zip(*frame.sampling.values(), strict=True))
    across, down = factors[0] if len(factors) == 1 else (1, 1)
    columns = math.ceil(frame.width * across / (side * max_across))
    rows = math.ceil(frame.height * down / (side * max_down))
    if not columns * rows:
        raise ValueError(_BAD_HEADER)
    return columns * rows, [1] if len(factors) == 1 else [h * v for h, v in factors]
