"""Decodes a whole JPEG to the same pixels as Pillow, and reports damage that Pillow ignores."""

import contextlib
import io
import math
import re
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageFile

from ffcv_bridge.beton.reading.stray_bytes import remove_stray_bytes
from ffcv_bridge.compiler.ir.samples import MAX_PIXELS
from ffcv_bridge.compiler.kernels.jpeg.files import Scanned, scan
from ffcv_bridge.compiler.kernels.jpeg.markers import find_end_marker, read_frame_header
from ffcv_bridge.compiler.kernels.jpeg.native import decode_rows

_MAX_ARITHMETIC_STRAY_BYTES = 64


@dataclass(frozen=True)
class DecodedJpeg:
    pixels: np.ndarray | Image.Image  # An HWC array if the file is RGB.
    content: bytes  # The file's bytes, minus any stray bytes that prevented decoding.

    def to_image(self) -> Image.Image:
        return Image.fromarray(self.pixels) if isinstance(self.pixels, np.ndarray) else self.pixels


def scan_jpeg(content: bytes) -> Scanned | None:
    """Return None unless the file is a sound colour JPEG, to whose size Pillow would not object."""
    scanned = scan(content)
    limit = Image.MAX_IMAGE_PIXELS or MAX_PIXELS
    return scanned if scanned and math.prod(scanned.size) <= limit else None


def decode_jpeg(content: bytes, opened: Image.Image) -> DecodedJpeg:
    """Decode `content`, already opened by Pillow as `opened`. Raises `ValueError` if damaged."""
    try:
        return _decode_intact(content, opened)
    except ValueError as error:
        if find_end_marker(content) >= 0:
            raise
        if ImageFile.LOAD_TRUNCATED_IMAGES:
            return _decode_in_pillow(content)
        raise ValueError(
            "the JPEG is truncated. To accept such files, set "
            "PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True"
        ) from error


def _decode_intact(content: bytes, opened: Image.Image) -> DecodedJpeg:
    failure = ValueError("Corrupt JPEG data: it has no valid frame header")
    if opened.mode != "CMYK":
        try:
            return _decode_strictly(content, opened)
        except ValueError as error:
            failure = error
    frame = read_frame_header(content)
    if frame is None:
        raise failure
    if frame.is_arithmetic and opened.mode != "CMYK":
        return _decode_arithmetic_with_stray_end(content, opened, failure)
    clean = content if frame.is_arithmetic else remove_stray_bytes(content, frame)
    # Our decoder outputs only RGB, and needs libjpeg-turbo 3 or later for lossless JPEGs.
    if opened.mode == "CMYK" or frame.is_lossless:
        return _decode_in_pillow(clean)
    return _decode_strictly(clean, opened)


def _decode_arithmetic_with_stray_end(
    content: bytes, opened: Image.Image, failure: ValueError
) -> DecodedJpeg:
    """Damage is undetectable in arithmetic coding, so only a few trailing bytes count as stray."""
    if (count := re.search(r"(\d+) stray bytes", str(failure))) is None:
        raise failure
    size = int(count[1])
    end = find_end_marker(content)
    if size <= _MAX_ARITHMETIC_STRAY_BYTES and end > size:
        with contextlib.suppress(ValueError):  # The bytes may have been before another marker.
            return _decode_strictly(content[: end - size] + content[end:], opened)
    raise ValueError(f"Corrupt JPEG data: {size:,} bytes of its arithmetic code are left over")


def _decode_in_pillow(content: bytes) -> DecodedJpeg:
    image = Image.open(io.BytesIO(content)).copy()
    return DecodedJpeg(np.array(image) if image.mode == "RGB" else image, content)


def _decode_strictly(content: bytes, opened: Image.Image) -> DecodedJpeg:
    width, height = opened.size
    pixels = decode_rows(content, height, width, height)
    return DecodedJpeg(pixels if opened.mode == "RGB" else Image.fromarray(pixels[..., 0]), content)
