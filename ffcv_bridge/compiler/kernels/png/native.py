"""Calls the functions of `png.h` from Python. They run without the GIL."""

import ctypes

import numpy as np
from PIL import Image

from ffcv_bridge.compiler.ir.samples import find_address
from ffcv_bridge.compiler.kernels.png._png import DECODE_FILES, READ_HEADERS

_INT = ctypes.c_int64
_FIELDS = """
    content size pixels is_valid findings height width channels depth colour_type
    palette_offset palette_size data_offset data_size
"""


class PngFile(ctypes.Structure):
    """The structure in `png.h`. Its user keeps `content` and `pixels` alive."""

    _fields_ = tuple((name, _INT) for name in _FIELDS.split())


_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.POINTER(PngFile), _INT, _INT)
read_headers = _FUNCTION(READ_HEADERS)
decode_files = _FUNCTION(DECODE_FILES)


def limit_pixels(limit: int) -> int:
    """Lower a limit to the number of pixels that Pillow opens with no warning."""
    return int(min(Image.MAX_IMAGE_PIXELS or limit, limit))


def read_header(content: np.ndarray, max_pixels: int) -> PngFile:
    """Read the chunks of one file, which is a contiguous array of bytes."""
    file = PngFile(find_address(content), content.size)
    read_headers(file, 1, max_pixels)
    return file


def decode_into(file: PngFile, pixels: np.ndarray, options: int = 0) -> bool:
    """Fill a contiguous array of the file's size. Returns False if its image data is damaged."""
    file.pixels = find_address(pixels)
    decode_files(file, 1, options)
    return bool(file.is_valid)
