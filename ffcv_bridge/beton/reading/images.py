"""Opens image files for `write` and `Decode`, respecting the program's Pillow settings."""

import io
import re
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ffcv_bridge.compiler.kernels.jpeg.markers import read_frame_header

JPEG_FORMATS = ("JPEG", "MPO")
# By the byte order in a raw mode of Pillow's. The native one, N, is little-endian.
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B"}


def open_image(content: bytes) -> Image.Image:
    """Like `Image.open`, with errors that name the cause. The pixels are not read yet."""
    try:
        image = _identify(content)
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, which is Pillow's "
            "limit. If you trust the file, raise PIL.Image.MAX_IMAGE_PIXELS"
        ) from error
    # Pillow reads uncompressed planes as 8-bit whatever their depth, which produces noise.
    if has_deep_colour(image) and _is_planar(image) and _get_tile(image)[0] == "raw":
        raise ValueError(
            "it is an uncompressed 16-bit TIFF with separate colour planes, which Pillow misreads. "
            "Save it with interleaved samples"
        )
    return image


def is_image_file(content: bytes) -> bool:
    try:
        open_image(content)
    except Exception:  # Pillow's plugins raise many kinds.
        return False
    return True


def _identify(content: bytes) -> Image.Image:
    # Import plugins in Pillow's order: importing all at once could replace the program's own.
    for import_plugins in (Image.preinit, Image.init):
        import_plugins()
        formats = [name for name in Image.ID if name != "EPS"]  # EPS would run Ghostscript.
        try:
            return Image.open(io.BytesIO(content), formats=formats)
        except UnidentifiedImageError:
            continue
    raise ValueError(f"it is {_describe_unknown(content)}")


def _describe_unknown(content: bytes) -> str:
    if (frame := read_frame_header(content)) is not None and frame.bits != 8:
        return f"a {frame.bits}-bit JPEG, which Pillow cannot read. Convert it to a 16-bit PNG"
    if content[4:11] == b"ftyphei":
        return "HEIC, which Pillow reads only with a plugin. Register one, such as pillow-heif's"
    if content[4:11] == b"ftypavi":
        return "AVIF that this Pillow cannot open. Pillow reads AVIF from version 11.3 on"
    return "not an image that Pillow can read" if content else "empty"


def _get_tile(opened: Any) -> Any:
    """Return the name, box, offset and arguments of Pillow's decoder. Call it before `load()`."""
    return opened.tile[0]


def _is_planar(opened: Any) -> bool:
    return opened.format == "TIFF" and opened.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2


def has_deep_colour(opened: Any) -> bool:
    """Whether an image not yet loaded has 16-bit colour, which Pillow reduces to 8 bits."""
    if opened.mode not in ("RGB", "RGBA", "RGBX", "CMYK"):  # Newer releases open RGBX as RGB.
        return False
    if opened.format == "TIFF":
        return bool(np.max(opened.tag_v2.get(ExifTags.Base.BitsPerSample, 1)) == 16)
    if opened.format == "PNG":
        return bool(opened.tile) and ";16" in str(_get_tile(opened)[3])
    return opened.format == "PPM" and _get_ppm_maximum(opened) > 255


def _get_ppm_maximum(opened: Image.Image) -> int:
    decoder, _, _, arguments = _get_tile(opened)
    return 255 if decoder == "raw" else arguments[-1]


def decode_deep_colour(content: bytes, opened: Image.Image) -> np.ndarray:
    """Decode an image that is not loaded yet to uint16, in Pillow's channel order.

    Pillow keeps the high bytes. Told that the byte order is the other one, it keeps the low bytes.
    """
    if opened.format == "PPM":
        return _decode_deep_ppm(content, opened)
    arguments = _get_tile(opened)[3]
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    if raw_mode == "LA;16B":  # It has no counterpart, but its four bytes can pass as RGBA.
        low = _load_in_raw_mode(content, "RGBA")[..., [1, 1, 1, 3]]
    elif re.fullmatch("RGB[AX]?;16[BLN]", raw_mode) and not _is_planar(opened):
        low = _load_in_raw_mode(content, raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]])
    else:
        raise ValueError(
            "its 16-bit colour cannot be read exactly, as with CMYK, separate planes or "
            f"premultiplied alpha. Pass Decode({opened.mode!r}) for Pillow's 8 bits, or save it "
            "as a 16-bit PNG"
        )
    values = np.asarray(opened).astype(np.uint16) << 8 | low
    return np.ascontiguousarray(values[..., : 3 if opened.mode == "RGBX" else 4])


def _load_in_raw_mode(content: bytes, raw_mode: str) -> np.ndarray:
    image: Any = open_image(content)
    for number, tile in enumerate(image.tile):
        arguments = raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:])
        make_tile = getattr(tile, "_make", tuple)  # Newer releases have named tuples.
        image.tile[number] = make_tile([*tile[:3], arguments])
    return np.asarray(image)


def _decode_deep_ppm(content: bytes, opened: Image.Image) -> np.ndarray:
    """Stretch the values to 16 bits, as Pillow does for grey PGM files."""
    decoder, _, offset, _ = _get_tile(opened)
    count = opened.height * opened.width * len(opened.mode)
    if decoder == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", content[offset:]).split()[:count], np.uint16)
    else:
        values = np.frombuffer(content, ">u2", count, offset)
    maximum = _get_ppm_maximum(opened)
    stretched = np.rint(values.clip(max=maximum) / maximum * 65535).astype(np.uint16)
    return stretched.reshape(opened.height, opened.width, len(opened.mode))


def restore_sixteen_bits(image: Image.Image) -> Image.Image:
    """Convert 16-bit grey to mode `I;16`. Pillow opens some such files in the 32-bit mode `I`."""
    if image.mode == "I" and image.format in ("PPM", "PNG"):
        return Image.fromarray(np.asarray(image).astype(np.uint16))
    return image
