"""Decodes PNG files to Pillow's values, without the GIL. A doubtful file is left to Pillow."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from PIL import Image

from ffcv_bridge.compiler.ir.samples import MAX_PIXELS, PLAIN_MODES, find_address
from ffcv_bridge.compiler.kernels.png import _png, native
from ffcv_bridge.compiler.kernels.png.native import PngFile

_SIGNATURE = b"\x89PNG"
_MODES = {_png.RGB: "RGB", _png.INDEXED: "P", _png.GREY_ALPHA: "LA", _png.RGBA: "RGBA"}
_GREY_MODES = {1: "1", 2: "L", 4: "L", 8: "L", 16: "I;16"}  # By depth.
_DTYPES: dict[str, type[np.generic]] = {"1": np.bool_, "I;16": np.uint16}
# Pillow lets text with these keywords change how it decodes.
_PILLOW_SETTINGS = frozenset(["interlace", "bbox", "default_image"])
_ALIGNMENT = 64


@dataclass(frozen=True)
class DecodedPng:
    pixels: np.ndarray  # HWC.
    mode: str
    palette: bytes

    def to_image(self) -> Image.Image:
        height, width, _ = self.pixels.shape
        raw_mode = "1;8" if self.mode == "1" else self.mode  # A byte for each pixel.
        image = Image.frombytes(self.mode, (width, height), self.pixels.data, "raw", raw_mode)
        if self.mode == "P":
            image.putpalette(self.palette)
        return image


def decode_png(content: bytes, opened: Image.Image) -> DecodedPng | None:
    """Decode a file if it is a PNG. Pillow has `opened` it, and so has checked its metadata."""
    if opened.format != "PNG" or not _pillow_reads_pngs() or _PILLOW_SETTINGS & opened.info.keys():
        return None
    file = native.read_header(np.frombuffer(content, np.uint8), MAX_PIXELS)
    if not file.is_valid or file.findings & _png.HAS_LATE_METADATA:
        return None
    pixels = _view_pixels(file, np.empty(_count_bytes(file), np.uint8), 0)
    return _describe(file, pixels) if native.decode_into(file, pixels) else None


@dataclass(frozen=True)
class PngDecoder:
    """Decodes many files in one call, each to an HWC array or a PIL image."""

    mode: str | None = None  # That of the `Decode`. Pillow converts the files of other modes.
    array_mode: str | None = None  # Images of this mode become arrays, as the next step wants that.

    def decode(
        self, addresses: Sequence[int], sizes: Sequence[int], allocate: Callable[[int], np.ndarray]
    ) -> dict[int, np.ndarray | Image.Image]:
        """Return the values by position. Any other file, damaged or not, is left out."""
        positions = [
            position
            for position, size in enumerate(sizes)
            if ctypes.string_at(addresses[position], min(size, len(_SIGNATURE))) == _SIGNATURE
        ]
        if not (positions and _pillow_reads_pngs()):
            return {}
        files = (PngFile * len(positions))(*[PngFile(addresses[at], sizes[at]) for at in positions])
        native.read_headers(files, len(files), native.limit_pixels(MAX_PIXELS))
        accepted = {}
        for position, file in zip(positions, files, strict=True):
            if self._accepts(file):
                accepted[position] = file
            else:
                file.is_valid = False
        if not accepted:
            return {}
        arrays = _allocate_pixels(list(accepted.values()), allocate)
        native.decode_files(files, len(files), 0)
        return {
            position: self._make_value(file, pixels)
            for (position, file), pixels in zip(accepted.items(), arrays, strict=True)
            if file.is_valid
        }

    def _accepts(self, file: PngFile) -> bool:
        if not file.is_valid or file.findings & _png.HAS_UNKNOWN_METADATA:
            return False
        mode = _find_mode(file)
        lacks_info = file.findings & _png.HAS_METADATA and not self._gives_array(mode)
        return self.mode in (None, mode) and not lacks_info

    def _gives_array(self, mode: str) -> bool:
        return mode == self.array_mode or mode in PLAIN_MODES.values()

    def _make_value(self, file: PngFile, pixels: np.ndarray) -> np.ndarray | Image.Image:
        return pixels if self._gives_array(_find_mode(file)) else _describe(file, pixels).to_image()


def _pillow_reads_pngs() -> bool:
    """Whether the program has not registered a plugin of its own for them."""
    return "PNG" not in Image.OPEN or Image.OPEN["PNG"][0].__module__ == "PIL.PngImagePlugin"


def _find_mode(file: PngFile) -> str:
    return _MODES.get(file.colour_type) or _GREY_MODES[file.depth]


def _count_bytes(file: PngFile) -> int:
    return file.height * file.width * file.channels * (2 if file.depth == 16 else 1)


def _view_pixels(file: PngFile, memory: np.ndarray, offset: int) -> np.ndarray:
    dtype = _DTYPES.get(_find_mode(file), np.uint8)
    return np.ndarray((file.height, file.width, file.channels), dtype, memory, offset)


def _describe(file: PngFile, pixels: np.ndarray) -> DecodedPng:
    palette = ctypes.string_at(file.content + file.palette_offset, file.palette_size)
    return DecodedPng(pixels, _find_mode(file), palette)


def _allocate_pixels(
    files: Sequence[PngFile], allocate: Callable[[int], np.ndarray]
) -> list[np.ndarray]:
    """Return an array for each file, all in one new buffer, and point the files at them."""
    sizes = [-(-_count_bytes(file) // _ALIGNMENT) * _ALIGNMENT for file in files]
    *offsets, total = accumulate(sizes, initial=0)
    memory = allocate(total)
    start = find_address(memory)
    arrays = []
    for file, offset in zip(files, offsets, strict=True):
        file.pixels = start + offset
        arrays.append(_view_pixels(file, memory, offset))
    return arrays
