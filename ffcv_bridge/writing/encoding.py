"""Makes the bytes that an `RGBImageField` holds of a file, a PIL image, an array or a tensor."""

import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ffcv.libffcv import imdecode
from PIL import ExifTags, Image, UnidentifiedImageError

from ffcv_bridge.adapters.samples import NATURAL_LAYOUT, find_kind, guess_layout, to_array
from ffcv_bridge.dataset.checks import JPEG, MAX_PIXELS, RAW
from ffcv_bridge.dataset.files import decode_jpeg

_DEFAULT_QUALITY = 90
_LONGEST_SIDE = 65_500  # JPEG's limit, and nearly the field's.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Encoded:
    mode: int
    width: int
    height: int
    content: bytes
    is_kept: bool = False  # Whether these are the very bytes of a file.


@dataclass(frozen=True)
class Encoder:
    """The keywords of `write`. Whatever a call raises means that the image is unreadable."""

    max_side: int | None
    quality: int | None
    raw: bool
    apply_exif: bool

    def __call__(self, source: Any) -> Encoded:
        if not isinstance(source, Path):
            return self._encode(_to_pil(source))
        content = source.read_bytes()
        image = _open(content)
        if image.format in ("JPEG", "MPO") and image.mode in ("L", "RGB"):
            if not _decodes_in_ffcv(content, image):
                decode_jpeg(content, image.height, image.width)  # It raises if that is for damage.
            elif not self._must_change(image):
                return Encoded(JPEG, *image.size, content, is_kept=True)
        return self._encode(image)

    def _must_change(self, jpeg: Any) -> bool:
        is_too_large = self.max_side is not None and max(jpeg.size) > self.max_side
        is_too_fine = self.quality is not None and _sum_steps(jpeg) < _sum_steps_at(self.quality)
        return self.raw or is_too_large or is_too_fine or self._find_turn(jpeg) is not None

    def _find_turn(self, image: Image.Image) -> Image.Transpose | None:
        try:
            return (
                _TURNS.get(image.getexif()[ExifTags.Base.Orientation]) if self.apply_exif else None
            )
        except Exception:  # It has none, or EXIF data that is broken, as is common.
            return None

    def _encode(self, image: Image.Image) -> Encoded:
        image.load()
        if (turn := self._find_turn(image)) is not None:
            image = image.transpose(turn)
        if image.mode.startswith(("I", "F")):  # Pillow would clip, and leave white or black.
            values = np.asarray(image)
            image = _to_pil(values.astype(np.uint16) if image.mode.startswith("I;") else values)
        image = (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
        if self.max_side is not None:
            image.thumbnail((self.max_side,) * 2, Image.Resampling.LANCZOS, reducing_gap=3)
        if max(image.size) > _LONGEST_SIDE or image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width} x {image.height} is too large. Set a longest side")
        if self.raw:
            return Encoded(RAW, *image.size, image.tobytes())
        image.info = {}
        return Encoded(JPEG, *image.size, _compress(image, self.quality or _DEFAULT_QUALITY))


def _open(content: bytes) -> Image.Image:
    Image.init()
    try:
        return Image.open(io.BytesIO(content), formats=[it for it in _FORMATS if it in Image.OPEN])
    except UnidentifiedImageError:
        kind = "HEIC, which Pillow reads only with a plugin" if b"ftyphei" in content[:16] else None
        raise ValueError(f"it is {kind or ('no image' if content else 'empty')}") from None


def _compress(image: Image.Image, quality: int) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def _sum_steps(jpeg: Any) -> int:
    """The coarser a JPEG, the larger the steps by which its brightness is quantised."""
    return sum(next(iter(jpeg.quantization.values())))


@cache
def _sum_steps_at(quality: int) -> int:
    return _sum_steps(_open(_compress(Image.new("RGB", (8, 8)), quality)))


def _decodes_in_ffcv(content: bytes, image: Image.Image) -> bool:
    size = image.height, image.width
    return (
        imdecode(np.frombuffer(content, np.uint8), np.empty((*size, 3), np.uint8), *size, *size)
        == 0
    )


def _to_pil(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise TypeError(f"it is a {type(image).__name__}, not a PIL image, an array or a tensor")
    array = np.atleast_3d(to_array(image))
    if guess_layout(tuple(image.shape), NATURAL_LAYOUT[find_kind(image)]) == "chw":
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise ValueError(f"its shape {tuple(image.shape)} is not that of an image")
    peak = 1 if array.dtype.kind in "bf" else 65535 if array.dtype == np.uint16 else 255
    if not -1e-3 <= array.min() <= array.max() <= peak + 1e-3:
        raise ValueError(
            f"its {array.dtype} values are not within 0..{peak}. Scale them, or leave Normalize out"
        )
    levels = array if array.dtype == np.uint8 else np.rint(array * (255 / peak)).astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
