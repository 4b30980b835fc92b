"""Scans and decodes JPEG files that have no index, without the GIL.

A file gives None unless it is a baseline colour JPEG that libjpeg-turbo decodes to its end with no
warning, and to the same pixels. Exif data is not read, and the number of pixels is not limited.
A file is given as bytes, or as a contiguous array of them.
"""

from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from ffcv_bridge.compiler.kernels.jpeg import _jpeg

Order = Literal["RGB", "BGR", "RGBX"]

_ORDERS = {"RGB": 0, "BGR": 1, "RGBX": 2}  # As in seeking.h.


class Scanned(NamedTuple):
    """A JPEG that a scan or an index vouches for, so that any part of it can be decoded."""

    memory: np.ndarray  # The file, and then its seek table.
    length: int  # Of the file.
    size: tuple[int, int]  # Height and width.


def scan(content: bytes | np.ndarray) -> Scanned | None:
    """Check a whole JPEG, and return a copy from which any crop decodes quickly."""
    if (measures := _jpeg.measure(content)) is None:
        return None
    size, length, room = measures
    memory = np.empty(length + room, np.uint8)
    if not (table_length := _jpeg.scan_into(content, size, memory)):
        return None
    return Scanned(memory[: length + table_length], length, size)


def decode(content: bytes | np.ndarray | Scanned, order: Order = "RGB") -> np.ndarray | None:
    """Return a whole JPEG as a new HWC array of uint8. The X of "RGBX" is 255.

    A `Scanned` is not scanned again, unless its table is empty. It may be grey, which is decoded
    to colour. It can still give None, and is then left to libjpeg-turbo.
    """
    memory: bytes | np.ndarray
    if isinstance(content, Scanned):
        memory, length, size = content
    elif measures := _jpeg.measure(content):
        memory = content
        size, length, _ = measures
    else:
        return None
    pixels = np.empty((*size, len(order)), np.uint8)
    return pixels if _jpeg.decode_into(memory, length, size, _ORDERS[order], pixels) else None


def decode_image(content: bytes | np.ndarray | Scanned) -> Image.Image | None:
    """Like `decode`, but return a PIL image of mode RGB, with no format and no info."""
    if (pixels := decode(content, "RGBX")) is None:  # Pillow's own layout, so it is only copied.
        return None
    return Image.frombytes("RGB", pixels.shape[1::-1], pixels.data, "raw", "RGBX")
