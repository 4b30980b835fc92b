"""Parses the images, arrays and JSON in a `BytesField`. An exception means an unreadable sample."""

import io
import json

import numpy as np
from PIL import Image

from ffcv_bridge.beton.reading.images import (
    JPEG_FORMATS,
    decode_deep_colour,
    has_deep_colour,
    open_image,
)
from ffcv_bridge.beton.reading.jpeg import decode_jpeg
from ffcv_bridge.compiler.ir.samples import PLAIN_MODES
from ffcv_bridge.compiler.kernels.jpeg.files import decode_image
from ffcv_bridge.compiler.kernels.png.images import decode_png

_ZIP_NAME_OFFSET = 30


def parse_json(content: bytes) -> object:
    return json.loads(content.partition(b"\0")[0])


def is_array_file(content: bytes) -> bool:
    """Whether it is a .npy file, or a .npz file that NumPy wrote for an unnamed array."""
    is_npz = content.startswith(b"PK\3\4") and content.startswith(b"arr_0.npy", _ZIP_NAME_OFFSET)
    return is_npz or content.startswith(np.lib.format.MAGIC_PREFIX)


def parse_array(content: bytes) -> np.ndarray:
    loaded = np.load(io.BytesIO(content))
    return loaded if isinstance(loaded, np.ndarray) else loaded["arr_0"]


def parse_as_pillow(content: bytes) -> Image.Image:
    """Return a loaded image in the file's own mode, as `Image.open` gives it."""
    return load_image(open_image(content), content)


def load_image(opened: Image.Image, content: bytes) -> Image.Image:
    """Return a loaded copy of the image that Pillow has `opened` from `content`."""
    if opened.format in JPEG_FORMATS:
        loaded = decode_image(content) or decode_jpeg(content, opened).to_image()
    elif png := decode_png(content, opened):
        loaded = png.to_image()
    else:
        loaded = opened.copy()
    loaded.format = opened.format
    loaded.info = opened.info
    return loaded


def parse_image(mode: str | None, content: bytes) -> np.ndarray | Image.Image:
    """Return an HWC array, or a PIL image if the mode could not be inferred from an array."""
    image = open_image(content)
    if image.format in JPEG_FORMATS:
        decoded = decode_jpeg(content, image)
        if image.mode == "RGB" and mode in (None, "RGB"):
            return decoded.pixels
        image = decoded.to_image()
    elif mode is None and has_deep_colour(image):
        return decode_deep_colour(content, image)
    elif png := decode_png(content, image):
        if png.mode in PLAIN_MODES.values() and mode in (None, png.mode):
            return png.pixels
        info = image.info
        image = png.to_image()
        image.info = info
    if image.mode == "I;16B":  # torch supports only native byte order.
        image = Image.fromarray(np.asarray(image).astype(np.uint16))
    image = image if mode in (None, image.mode) else image.convert(mode)
    return np.atleast_3d(np.array(image)) if image.mode in PLAIN_MODES.values() else image.copy()
