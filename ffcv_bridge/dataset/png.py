"""Decodes many PNG files at once, without the GIL, to the values that `parse_image` would give."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ffcv_bridge.dataset.checks import MAX_PIXELS
from ffcv_bridge.ir.samples import PLAIN_MODES, find_address
from ffcv_bridge.kernels.png import chunks, rows
from ffcv_bridge.kernels.png.inflating import Inflater, find_inflater
from ffcv_bridge.kernels.vm.jit import call_function

_MODES = {chunks.RGB: "RGB", chunks.INDEXED: "P", chunks.GREY_ALPHA: "LA", chunks.RGBA: "RGBA"}
_GREY_MODES = {1: "1", 2: "L", 4: "L", 8: "L", 16: "I;16"}  # By depth.
_DTYPES: dict[str, Any] = {"1": np.bool_, "I;16": np.uint16}
_ALIGNMENT = 64


@dataclass(frozen=True)
class PngDecoder:
    mode: str | None = None  # That of the `Decode`. Pillow converts the files of other modes.
    array_mode: str | None = None  # Images of this mode become arrays, as the next step wants that.

    def decode(
        self, addresses: Sequence[int], sizes: Sequence[int], allocate: Callable[[int], np.ndarray]
    ) -> dict[int, Any]:
        """Return the values by position. Any other file, damaged or not, is left to Pillow."""
        positions = [
            position
            for position, size in enumerate(sizes)
            if ctypes.string_at(addresses[position], min(size, 8)) == chunks.SIGNATURE
        ]
        if not (positions and _pillow_reads_pngs() and (inflater := find_inflater())):
            return {}
        records = np.zeros((len(positions), chunks.FIELDS), np.int64)
        records[:, chunks.FILE] = [addresses[each] for each in positions]
        records[:, chunks.FILE_SIZE] = [sizes[each] for each in positions]
        max_pixels = int(min(Image.MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS))
        call_function(
            chunks.read_chunks, find_address(records), len(records), inflater.crc32, max_pixels
        )
        accepted = [n for n, record in enumerate(records.tolist()) if self._accepts(record)]
        if not accepted:
            return {}
        memory = _decode_pixels(records := records[accepted], inflater, allocate)
        start = find_address(memory)
        return {
            positions[number]: self._make_value(record, memory, record[chunks.OUT] - start)
            for number, record in zip(accepted, records.tolist(), strict=True)
            if record[chunks.IS_VALID]
        }

    def _accepts(self, record: list[int]) -> bool:
        if not record[chunks.IS_VALID] or self.mode not in (None, mode := _find_mode(record)):
            return False
        return self._gives_array(mode) or not record[chunks.HAS_METADATA]  # It would be in `info`.

    def _gives_array(self, mode: str) -> bool:
        return mode == self.array_mode or mode in PLAIN_MODES.values()

    def _make_value(self, record: list[int], memory: np.ndarray, offset: int) -> Any:
        mode, height, width = _find_mode(record), record[chunks.HEIGHT], record[chunks.WIDTH]
        shape = height, width, record[chunks.CHANNELS]
        pixels = np.ndarray(shape, _DTYPES.get(mode, np.uint8), memory, offset)
        if self._gives_array(mode):
            return pixels
        raw_mode = "1;8" if mode == "1" else mode  # A byte for each pixel.
        image = Image.frombytes(mode, (width, height), pixels.data, "raw", raw_mode)
        if mode == "P":
            image.putpalette(ctypes.string_at(record[chunks.PALETTE], record[chunks.PALETTE_SIZE]))
        return image


def _pillow_reads_pngs() -> bool:
    """Whether the program has not registered a plugin of its own for them."""
    return "PNG" not in Image.OPEN or Image.OPEN["PNG"][0].__module__ == "PIL.PngImagePlugin"


def _find_mode(record: list[int]) -> str:
    return _MODES.get(record[chunks.COLOUR_TYPE]) or _GREY_MODES[record[chunks.DEPTH]]


def _decode_pixels(
    records: np.ndarray, inflater: Inflater, allocate: Callable[[int], np.ndarray]
) -> np.ndarray:
    """Decode the files to one new buffer, and set each record's `OUT` to its place there."""
    values = records[:, [chunks.HEIGHT, chunks.WIDTH, chunks.CHANNELS]].prod(axis=1)
    sizes = values * np.where(records[:, chunks.DEPTH] == 16, 2, 1) + rows.OVERRUN
    sizes += -sizes % _ALIGNMENT
    memory, scratch = allocate(int(sizes.sum())), allocate(rows.count_scratch_bytes(records))
    records[:, chunks.OUT] = find_address(memory) + sizes.cumsum() - sizes
    with inflater.open_state() as state:
        work = find_address(records), len(records), find_address(scratch)
        call_function(rows.decode_files, *work, inflater.inflate, state)
    return memory
