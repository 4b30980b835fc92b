"""Decodes a whole JPEG to the same pixels as Pillow, and reports damage that Pillow ignores."""

import contextlib
import io
import re
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageFile

from ffcv_bridge.dataset.jpeg_markers import find_end_marker, read_frame_header
from ffcv_bridge.dataset.stray_bytes import remove_stray_bytes
from ffcv_bridge.kernels.colour import store
from ffcv_bridge.kernels.geometry.taps import Filter
from ffcv_bridge.kernels.jpeg import decode
from ffcv_bridge.kernels.jpeg._jpeg import DECODE
from ffcv_bridge.kernels.vm.frame import FRAME, RESULT, Status, read_message, set_sources
from ffcv_bridge.kernels.vm.machine import Program

_MAX_ARITHMETIC_STRAY_BYTES = 64


@dataclass(frozen=True)
class DecodedJpeg:
    pixels: np.ndarray | Image.Image  # An HWC array if the file is RGB.
    content: bytes  # The file's bytes, minus any stray bytes that prevented decoding.

    def to_image(self) -> Image.Image:
        return Image.fromarray(self.pixels) if isinstance(self.pixels, np.ndarray) else self.pixels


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
    size, end = int(count[1]), find_end_marker(content)
    if size <= _MAX_ARITHMETIC_STRAY_BYTES and end > size:
        with contextlib.suppress(ValueError):  # The bytes may have been before another marker.
            return _decode_strictly(content[: end - size] + content[end:], opened)
    raise ValueError(f"Corrupt JPEG data: {size:,} bytes of its arithmetic code are left over")


def _decode_in_pillow(content: bytes) -> DecodedJpeg:
    image = Image.open(io.BytesIO(content)).copy()
    return DecodedJpeg(np.array(image) if image.mode == "RGB" else image, content)


def _decode_strictly(content: bytes, opened: Image.Image) -> DecodedJpeg:
    width, height = opened.size
    pixels, frames = np.empty((height, width, 3), np.uint8), np.zeros(1, FRAME)
    result = np.array([(0, 0, pixels.ctypes.data)], RESULT)
    set_sources(frames, np.frombuffer(content, np.uint8).ctypes.data, height, width, 3, 1)
    frames["jpeg_size"], frames["verify"], frames["results"] = len(content), 1, result.ctypes.data
    _make_program().run(frames)
    if frames["status"][0] == Status.OUT_OF_MEMORY:
        raise MemoryError(f"There is not enough memory for a JPEG of {width} x {height} pixels")
    if frames["status"][0]:
        raise ValueError(read_message(frames[0]))
    return DecodedJpeg(pixels if opened.mode == "RGB" else Image.fromarray(pixels[..., 0]), content)


@cache
def _make_program() -> Program:
    decoding = decode.decode_viewport(decoder=DECODE, fast=0, filter=Filter.NONE, is_result=0)
    return Program([decoding, store.open_result(number=0), store.store_pixels()])
