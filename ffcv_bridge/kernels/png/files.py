"""Decodes one PNG file in place of Pillow or OpenCV, if both would accept it with no warning."""

import zlib
from typing import Literal

import numpy as np
from PIL import Image

from ffcv_bridge.kernels.png import chunks, rows
from ffcv_bridge.kernels.png.inflating import find_inflater
from ffcv_bridge.kernels.vm.jit import call_function

_MAX_SIDE = 1_000_000  # libpng's limit.
_MAX_PIXELS = 1 << 30  # OpenCV's limit.


def decode(content: bytes | np.ndarray, order: Literal["RGB", "BGR"] = "RGB") -> np.ndarray | None:
    """Return the stored values as a new uint8 array, or None to leave the file to a library.

    8-bit colour gives (H, W, 3) or (H, W, 4). 8-bit grey and palette indices give (H, W).
    """
    content = bytes(content)
    inflater = find_inflater()
    if inflater is None or not content.startswith(chunks.SIGNATURE) or not _is_plain(content):
        return None
    records = np.zeros((1, chunks.FIELDS), np.int64)
    record = records[0]
    record[chunks.FILE] = np.frombuffer(content, np.uint8).ctypes.data
    record[chunks.FILE_SIZE] = len(content)
    max_pixels = int(min(Image.MAX_IMAGE_PIXELS or _MAX_PIXELS, _MAX_PIXELS))
    call_function(chunks.read_chunks, records.ctypes.data, 1, inflater.crc32, max_pixels)
    height, width, channels = record[[chunks.HEIGHT, chunks.WIDTH, chunks.CHANNELS]].tolist()
    is_indexed = record[chunks.COLOUR_TYPE] == chunks.INDEXED
    if not record[chunks.IS_VALID] or max(height, width) > _MAX_SIDE or channels == 2:
        return None
    if not is_indexed and (record[chunks.DEPTH] != 8 or record[chunks.PALETTE]):
        return None
    memory = np.empty(height * width * channels + rows.OVERRUN, np.uint8)
    scratch = np.empty(rows.count_scratch_bytes(records), np.uint8)
    record[chunks.OUT] = memory.ctypes.data
    with inflater.open_state() as state:
        work = records.ctypes.data, 1, scratch.ctypes.data
        call_function(rows.decode_files, *work, inflater.inflate, state)
    if not record[chunks.IS_VALID]:
        return None
    pixels = memory[: -rows.OVERRUN].reshape(height, width, channels)
    if channels == 1:
        return pixels[..., 0]
    return pixels if order == "RGB" else pixels.take([2, 1, 0, 3][:channels], axis=2)


def _is_plain(content: bytes) -> bool:
    """Whether the file has no metadata, and every chunk has the right CRC."""
    start = len(chunks.SIGNATURE)
    while start < len(content):
        end = start + 8 + int.from_bytes(content[start : start + 4])
        chunk = content[start + 4 : end]
        if chunk[:4] not in (b"IHDR", b"PLTE", b"IDAT") and chunk != b"IEND":
            return False
        if zlib.crc32(chunk).to_bytes(4) != content[end : end + 4]:
            return False
        start = end + 4
    return True
