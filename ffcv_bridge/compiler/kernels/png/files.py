"""Decodes one PNG file in place of Pillow or OpenCV, if both would accept it with no warning."""

from typing import Literal

import numpy as np

from ffcv_bridge.compiler.kernels.png import _png
from ffcv_bridge.compiler.kernels.png.native import decode_into, limit_pixels, read_header

_MAX_PIXELS = 1 << 30  # OpenCV's limit.
_OPTIONS = {"RGB": _png.MATCH_LIBPNG, "BGR": _png.MATCH_LIBPNG | _png.SWAP_RED_AND_BLUE}


def decode(content: bytes | np.ndarray, order: Literal["RGB", "BGR"] = "RGB") -> np.ndarray | None:
    """Return the stored values as a new uint8 array, or None to leave the file to a library.

    8-bit colour gives (H, W, 3), or (H, W, 4) with alpha last. 8-bit grey, and palette indices of
    any depth, give (H, W). A file that is decoded has no `tRNS`, `eXIf` or `iCCP` chunk, no
    animation, and no metadata after its image data.
    """
    if not isinstance(content, np.ndarray):
        content = np.frombuffer(content, np.uint8)
    elif content.dtype != np.uint8 or not content.flags.c_contiguous:
        return None
    file = read_header(content, limit_pixels(_MAX_PIXELS))
    if not file.is_valid or file.findings & _png.MAY_TROUBLE_LIBPNG:
        return None
    if file.colour_type != _png.INDEXED and (file.depth != 8 or file.channels == 2):
        return None
    shape = file.height, file.width, file.channels
    pixels = np.empty(shape[:2] if file.channels == 1 else shape, np.uint8)
    return pixels if decode_into(file, pixels, _OPTIONS[order]) else None
