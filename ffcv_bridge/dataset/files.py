"""Parses what a `BytesField` holds. Whatever these functions raise means that it is damaged."""

import io
import json
import re
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from ffcv_bridge.adapters.samples import PLAIN_MODES
from ffcv_bridge.kernels import decode, store
from ffcv_bridge.kernels._jpeg import DECODE
from ffcv_bridge.kernels.frame import FRAME, RESULT, read_message, set_sources
from ffcv_bridge.kernels.machine import Program
from ffcv_bridge.kernels.taps import Filter

_MOST_STRAY_BYTES = 64  # More are the rest of the data, after the decoder has lost its way.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")


def parse_json(content: bytes) -> Any:
    return json.loads(content.partition(b"\0")[0])


def parse_image(mode: str | None, content: bytes) -> np.ndarray | Image.Image:
    """Return an HWC array, or a PIL image if an array would not tell its mode."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"Pillow cannot read it as any of {', '.join(_FORMATS)}") from None
    is_jpeg = image.format == "JPEG" and image.mode in ("L", "RGB")
    if is_jpeg and (pixels := decode_jpeg(content, image.height, image.width)) is not None:
        if (mode or image.mode) == "RGB":
            return pixels
        image = Image.fromarray(pixels if image.mode == "RGB" else pixels[..., 0])
    elif mode is None and image.mode in ("RGB", "RGBA") and ";16" in str(vars(image).get("tile")):
        return _decode_deep_colour(content)
    if image.mode == "I;16B":  # torch takes no other byte order than the machine's.
        image = Image.fromarray(np.asarray(image).astype(np.uint16))
    image = image if mode in (None, image.mode) else image.convert(mode)
    return np.atleast_3d(np.array(image)) if image.mode in PLAIN_MODES.values() else image.copy()


def decode_jpeg(content: bytes, height: int, width: int) -> np.ndarray | None:
    """To Pillow's pixels. Pillow itself would make up what is missing from a damaged file.

    Returns None for one with a few stray bytes at its end, as cameras leave, which do no harm.
    """
    pixels, frames = np.empty((height, width, 3), np.uint8), np.zeros(1, FRAME)
    result = np.array([(0, 0, pixels.ctypes.data)], RESULT)
    set_sources(frames, np.frombuffer(content, np.uint8).ctypes.data, height, width, 3, 1)
    frames["jpeg_size"], frames["verify"], frames["results"] = len(content), 1, result.ctypes.data
    _make_jpeg_program().run(frames)
    if not frames["status"][0]:
        return pixels
    stray = re.search(r"(\d+) extraneous bytes before marker 0xd9", read_message(frames[0]))
    if stray is None or int(stray[1]) > _MOST_STRAY_BYTES:
        raise ValueError(read_message(frames[0]))
    return None


@cache
def _make_jpeg_program() -> Program:
    decoding = decode.decode_view(decoder=DECODE, fast=0, filter=Filter.NONE)
    return Program([decoding, store.open_result(number=0), store.store_pixels()])


def _decode_deep_colour(content: bytes) -> np.ndarray:
    """Pillow would keep 8 of the 16 bits. OpenCV comes with FFCV."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("its pixels cannot be read")
    return np.ascontiguousarray(pixels[..., [2, 1, 0, 3][: pixels.shape[2]]])
