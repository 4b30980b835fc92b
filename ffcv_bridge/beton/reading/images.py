"""Opens image files for `write` and `Decode`, respecting the program's Pillow settings."""

import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ffcv_bridge.beton.reading.jpeg_markers import read_frame_header

JPEG_FORMATS = ("JPEG", "MPO")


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
    """Decode to uint16 in Pillow's channel order, using OpenCV, which FFCV already requires.

    OpenCV silently misreads some layouts, so the result is checked against Pillow's 8-bit one.
    """
    import cv2

    maximum = _get_ppm_maximum(opened) if opened.format == "PPM" else 65535
    expected, values = np.asarray(opened)[..., : 3 if opened.mode == "RGBX" else 4], None
    if opened.mode != "CMYK":
        values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is not None and values.dtype == np.uint16 and values.ndim == 3:
        values = values[..., [2, 1, 0, 3][: min(values.shape[2], expected.shape[2])]]
        if maximum != 65535:  # Pillow stretches grey PGM files in the same way.
            values = np.rint(values.clip(max=maximum) / maximum * 65535).astype(np.uint16)
        # Pillow rounds for some formats, and truncates for others.
        if (
            values.shape == expected.shape
            and np.abs((values >> 8).astype("i2") - expected).max() < 2
        ):
            return np.ascontiguousarray(values)
    raise ValueError(
        "its 16-bit colour cannot be read exactly, as with CMYK, separate planes, premultiplied "
        f"alpha or a truncated file. Pass Decode({opened.mode!r}) for Pillow's 8 bits, or save it "
        "as a 16-bit PNG"
    )


def restore_sixteen_bits(image: Image.Image) -> Image.Image:
    """Convert 16-bit grey to mode `I;16`. Pillow opens some such files in the 32-bit mode `I`."""
    if image.mode == "I" and image.format in ("PPM", "PNG"):
        return Image.fromarray(np.asarray(image).astype(np.uint16))
    return image
