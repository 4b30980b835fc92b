"""Encodes images: for an `RGBImageField`, or without loss for a `BytesField`."""

import contextlib
import io
import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image

from ffcv_bridge.beton.reading.files import parse_as_pillow
from ffcv_bridge.beton.reading.images import (
    JPEG_FORMATS,
    has_deep_colour,
    open_image,
    restore_sixteen_bits,
)
from ffcv_bridge.beton.reading.jpeg import decode_jpeg
from ffcv_bridge.beton.reading.stray_bytes import remove_stray_bytes
from ffcv_bridge.beton.writing.indexing import JpegShape, fit_seek_table, pack_entry
from ffcv_bridge.beton.writing.records import Mismatch, Size
from ffcv_bridge.compiler.ir.samples import (
    MAX_PIXELS,
    NATURAL_LAYOUT,
    find_kind,
    guess_layout,
    to_array,
)
from ffcv_bridge.compiler.kernels.jpeg.markers import (
    add_missing_huffman_tables,
    list_header,
    read_frame_header,
)
from ffcv_bridge.compiler.kernels.jpeg.native import decode_rows
from ffcv_bridge.utils.caching import cached_property

_DEFAULT_QUALITY = 90
_SCALING = "divides them by 257, so that 12-bit data is nearly black"
_MAX_SIDE = 65_500  # JPEG's limit, just below that of `RGBImageField`.
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("I", "I;16B", "F", "CMYK", "LAB", "PA")
_ORIENTATION = ExifTags.Base.Orientation
_APP1 = 0xE1  # The JPEG segments with EXIF and XMP data, where an orientation may be.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Encoded(NamedTuple):
    """An image as it is stored, and what was done to it."""

    content: bytes
    size: Size
    mode: str = "RGB"
    is_raw: bool = False  # Whether `content` is pixels, and not a file.
    is_kept: bool = False  # Whether `content` is the source's JPEG photo, byte for byte.
    is_cleaned: bool = False  # Whether the file was a JPEG with stray bytes.
    transpose: Image.Transpose | None = None  # What its EXIF orientation did to it.
    shrunk_from: Size | None = None  # Its upright size before it was shrunk, if it was.
    entry: bytes = b""  # For the index, if checking the file has already made it.


class _File:
    """An image file. Pillow's header parser is slow and holds the GIL, so few JPEGs go to it."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        frame = read_frame_header(content)
        size = (frame.width, frame.height) if frame and frame.bits == 8 else (0, 0)
        # Pillow warns of a large image, or refuses it, when it opens the file.
        is_usual = 0 < math.prod(size) <= (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
        self.size = size if is_usual else self.opened.size
        self.is_jpeg = is_usual or self.opened.format in JPEG_FORMATS

    @cached_property
    def opened(self) -> Image.Image:
        return open_image(self.content)


@dataclass(frozen=True)
class Encoder:
    """Encodes images with `write`'s options. Only those options make it change pixels' values.

    An exception other than `Mismatch` means that the image is unreadable.
    """

    max_side: int | None
    quality: int | None
    raw: bool
    apply_exif: bool
    to_rgb: bool
    drops_alpha: bool
    keep_original: bool

    def encode_photo(self, source: object) -> Encoded:
        """Return 8-bit RGB, as a JPEG or as pixels, for an image or an image file's bytes."""
        if not isinstance(source, bytes):
            return self._encode_pixels(source)
        file = _File(source)
        if file.is_jpeg:
            return self._encode_jpeg(file)
        if has_deep_colour(file.opened) and not self.to_rgb:
            raise _refuse_loss("has 16-bit colour", _SCALING)
        return self._encode_pixels(file.opened)

    def encode_losslessly(self, source: Image.Image | bytes) -> Encoded:
        """Return an image file with the source's mode and values, which is upright if wanted."""
        image = parse_as_pillow(source) if isinstance(source, bytes) else source  # Finds damage.
        transpose = self._find_transpose(image)
        if isinstance(source, bytes):
            if transpose is None:
                return Encoded(source, image.size, image.mode)
            if has_deep_colour(open_image(source)):
                raise Mismatch("Its 16-bit colour cannot be turned upright. Pass {no_exif}.")
        if transpose is not None:
            image = image.transpose(transpose)
            image.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
        return Encoded(_save_losslessly(image), image.size, image.mode, transpose=transpose)

    def _encode_jpeg(self, file: _File) -> Encoded:
        may_copy = not self._must_change(file)
        if may_copy and (copied := _copy_jpeg(file)):
            return copied
        content = file.content
        opened = file.opened
        decoded = decode_jpeg(content, opened)
        is_cleaned = decoded.content != content
        if may_copy:
            clean = decoded.content if is_cleaned else _clean_header(content)
            if clean != content and (copy := _copy_for_ffcv(clean, opened)):
                return Encoded(copy, opened.size, is_cleaned=True)
        is_lossy = _sum_steps(opened) > 0
        quality = self.quality
        if is_lossy and self.max_side and not self.raw:
            quality = quality or _DEFAULT_QUALITY
        encoded = self._encode(decoded.to_image(), self._find_transpose(opened), quality)
        return encoded._replace(is_cleaned=is_cleaned)

    def _encode_pixels(self, source: object) -> Encoded:
        transpose = None
        if isinstance(source, Image.Image):
            source.load()  # Loading finds the EXIF data of some formats, and applies a TIFF's.
            transpose = self._find_transpose(source)
            source = restore_sixteen_bits(source)
            if not source.mode.startswith(("I", "F")):  # Pillow would clip those modes' values.
                return self._encode(source, transpose, self.quality)
            values = np.asarray(source)
            source = values.astype(np.uint16) if source.mode.startswith("I;") else values
        pixels = self._to_uint8(_to_hwc(source))
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return self._encode(image, transpose, self.quality)

    def _to_uint8(self, array: np.ndarray) -> np.ndarray:
        if array.dtype == np.uint8:
            return array
        is_deep = array.dtype.kind == "u" and array.dtype.itemsize == 2
        peak = 1 if array.dtype.kind in "bf" else 65535 if is_deep else 255
        if not -1e-3 <= array.min() <= array.max() <= peak + 1e-3:
            raise Mismatch(
                f"Its {array.dtype} values are not within 0..{peak}. Scale them, leave Normalize "
                "out, or keep them with {keep_original}."
            )
        scaled = array * np.float32(255 / peak)
        pixels = np.rint(scaled)
        may_round = self.to_rgb or (self.quality is not None and not is_deep)
        tolerance = 0.07 if array.dtype == np.float16 else 1e-3  # For floats made from 8 bits.
        if not may_round and np.abs(scaled - pixels).max() > tolerance:
            if is_deep:
                raise _refuse_loss(f"has 16-bit values up to {array.max():,}", _SCALING)
            raise _refuse_loss("has floats between the levels of 8 bits", "rounds them")
        return pixels.astype(np.uint8)

    def _must_change(self, jpeg: _File) -> bool:
        return (
            self.raw
            or (self.max_side is not None and max(jpeg.size) > self.max_side)
            or (self.quality is not None and _sum_steps(jpeg.opened) < _sum_steps_at(self.quality))
            or (
                self.apply_exif
                and any(segment.marker == _APP1 for segment in list_header(jpeg.content))
                and self._find_transpose(jpeg.opened) is not None
            )
        )

    def _find_transpose(self, image: Image.Image) -> Image.Transpose | None:
        """Return what turns the image upright, or None if it is to stay as it is."""
        try:
            return _TRANSPOSES.get(image.getexif()[_ORIENTATION]) if self.apply_exif else None
        except Exception:  # The EXIF data is missing or, as is common, corrupt.
            return None

    def _encode(
        self, image: Image.Image, transpose: Image.Transpose | None, quality: int | None
    ) -> Encoded:
        """Return a JPEG if there is a `quality`, and otherwise the pixels."""
        if transpose is not None:
            image = image.transpose(transpose)
        upright = image.size
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if not self.drops_alpha and image.getchannel("A").getextrema()[0] != 255:
                raise _refuse_loss("has transparency, or a fourth channel", "drops it")
        image = image.convert("RGB")
        if self.max_side is not None:
            image.thumbnail((self.max_side,) * 2, Image.Resampling.LANCZOS, reducing_gap=3)
        _check_size(image.size)
        image.info = {}
        content = _compress(image, quality) if quality else image.tobytes()
        shrunk_from = None if image.size == upright else upright
        return Encoded(
            content, image.size, is_raw=not quality, transpose=transpose, shrunk_from=shrunk_from
        )


def _refuse_loss(fact: str, conversion: str) -> Mismatch:
    return Mismatch(
        f"It {fact}, but the field `image` holds 8-bit RGB. Pass {{keep_original}} to store the "
        f"images as they are, and read them with Decode(). Or pass {{to_rgb}}, which {conversion}."
    )


def _check_size(size: Size) -> None:
    if max(size) > _MAX_SIDE or math.prod(size) > MAX_PIXELS:
        raise ValueError(
            f"{size[0]} x {size[1]} is more than the {MAX_PIXELS:,} pixels, or {_MAX_SIDE:,} on "
            "a side, that can be loaded. Set a longest side"
        )


def _save_losslessly(image: Image.Image) -> bytes:
    file = io.BytesIO()
    if image.mode == "P":  # A PNG loses the indices that lie beyond its palette, such as 255.
        mode = image.palette.mode if image.palette else "RGB"  # RGBA after `quantize`.
        colours = bytes(image.getpalette(mode) or [])
        image = image.copy()
        image.putpalette(colours.ljust(256 * len(mode), b"\0"), mode)
    if image.mode in _PNG_MODES:
        image.save(file, "PNG")
    elif image.mode in _TIFF_MODES:
        image.save(file, "TIFF", compression="raw")
    else:
        raise ValueError(f"no image file keeps the mode {image.mode}. Pass it as an array")
    return file.getvalue()


def _compress(image: Image.Image, quality: int) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def _sum_steps(jpeg: Any) -> int:
    """Return the sum of the luminance quantisation steps, which grows as quality falls."""
    return sum(next(iter(jpeg.quantization.values()), ()))  # A lossless JPEG has no steps.


@cache
def _sum_steps_at(quality: int) -> int:
    return _sum_steps(open_image(_compress(Image.new("RGB", (8, 8)), quality)))


def _copy_jpeg(file: _File) -> Encoded | None:
    """Return the JPEG with its pixel data as it is, or None if that is damaged or unsuitable."""
    _check_size(file.size)
    content = file.content
    shape = JpegShape(file.size[1], file.size[0], 3)
    # Making the table and decoding each check the whole file, so either one is enough.
    table = fit_seek_table(content, shape)
    if (copy := content if table else _copy_for_ffcv(content, file.opened)) is None:
        return None
    entry = pack_entry(content, shape, table) if copy == content else b""
    return Encoded(copy, file.size, is_kept=copy == content, entry=entry)


def _copy_for_ffcv(content: bytes, opened: Any) -> bytes | None:
    """Return a JPEG with the same pixel data that stock FFCV decodes without a warning, or None."""
    frame = read_frame_header(content)
    # Whether FFCV decodes a lossless JPEG depends on the libjpeg-turbo that it was built with.
    if frame is None or frame.is_lossless or opened.mode == "CMYK":
        return None
    if any(table not in opened.quantization for *_, table in opened.layer):
        return None  # FFCV would take the missing table from the last image.
    copy = content if frame.is_arithmetic else add_missing_huffman_tables(content)
    try:
        decode_rows(copy, opened.height, opened.width, opened.height, strict=True)
    except ValueError:
        return None
    return copy


def _clean_header(content: bytes) -> bytes:
    """Remove stray bytes from the header. Our decoder skips them, but FFCV's reports an error."""
    frame = read_frame_header(content)
    if frame is not None and not frame.is_arithmetic:
        with contextlib.suppress(ValueError):
            return remove_stray_bytes(content, frame)
    return content


def _to_hwc(image: object) -> np.ndarray:
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise TypeError(f"it is a {type(image).__name__}, not a PIL image, an array or a file")
    array = np.atleast_3d(to_array(image))
    if guess_layout(tuple(image.shape), NATURAL_LAYOUT[find_kind(image)]) == "chw":
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise ValueError(f"its shape {tuple(image.shape)} is not that of an image")
    return array
