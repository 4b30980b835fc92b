"""Scans and decodes JPEG files that have no index, without the GIL.

Both functions return None unless the file is a baseline colour JPEG that libjpeg-turbo decodes to
its end with no warning, and to the same pixels. Neither reads Exif data, nor limits the size.
"""

import ctypes
from typing import Literal, NamedTuple

import numpy as np

from ffcv_bridge.kernels.jpeg import _jpeg
from ffcv_bridge.kernels.jpeg.native import decode_rows, make_seek_table

Order = Literal["RGB", "BGR", "RGBX"]

_read_size = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)(_jpeg.READ_SIZE)


class Scanned(NamedTuple):
    memory: np.ndarray  # The file, and then its seek table.
    length: int  # Of the file.
    size: tuple[int, int]  # Height and width.


def scan(content: bytes | np.ndarray) -> Scanned | None:
    """Check a whole JPEG, and return a copy from which any crop decodes quickly."""
    content = bytes(content)
    height, width = divmod(_read_size(content, len(content)), 1 << 16)
    table = make_seek_table(content, height, width, len(content) + 2 * height + 64)
    if not table:
        return None
    return Scanned(np.frombuffer(content + table, np.uint8), len(content), (height, width))


def decode(content: bytes | np.ndarray, order: Order = "RGB") -> np.ndarray | None:
    """Return a whole JPEG as a new HWC array of uint8. The X of "RGBX" is 255."""
    if (scanned := scan(content)) is None:
        return None
    memory, length, (height, width) = scanned
    pixels = decode_rows(
        memory[:length].tobytes(), height, width, height, memory[length:].tobytes()
    )
    if order == "RGBX":
        return np.dstack([pixels, np.full((height, width), 255, np.uint8)])
    return pixels if order == "RGB" else pixels[..., ::-1].copy()
