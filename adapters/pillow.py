"""Readers of Pillow's methods and functions.

A reader takes the image and the call's arguments, and looks only at the image's size and mode. It
returns None for anything unusual, and the library then does the work or raises its own error.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from ffcv_bridge.adapters import colours, shapes, templates
from ffcv_bridge.adapters.templates import (
    ARGUMENTS,
    COPY,
    INTEGERS,
    BoundCall,
    Template,
    are_numbers,
    bind,
)
from ffcv_bridge.compiler.ir import descriptions as d

Reader = Callable[..., BoundCall | None]

_MAX_PIXELS = 1 << 26
_MAX_RADIUS = 32
_FILTERS = {resampling.value: resampling.name.lower() for resampling in Image.Resampling}
_INTERPOLATING = ("box", "bilinear", "hamming", "bicubic", "lanczos")  # These keep a 1:1 axis.
_WARP_NUMBERS = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}
_AMOUNT = ARGUMENTS[0]
_BLACK = d.Border()


def read_size(size: Any) -> d.Size:
    """Return the height and width, given Pillow's width and height."""
    if not are_numbers(size, 2, INTEGERS) or min(size) < 1:
        return None
    height, width = int(size[1]), int(size[0])
    limit = min(Image.MAX_IMAGE_PIXELS or _MAX_PIXELS, _MAX_PIXELS)
    return (height, width) if height * width <= limit else None


def _read_border(image: Image.Image, colour: Any) -> d.Border:
    pixel: Any = Image.new(image.mode, (1, 1), colour).getpixel((0, 0))
    return d.Border(fill=pixel if isinstance(pixel, tuple) else (pixel,))


def _read_crop(image: Image.Image, box: Any = None) -> BoundCall | None:
    if box is None:
        return COPY
    if not are_numbers(box, 4):
        return None
    left, top, right, bottom = map(int, map(round, box))
    if (size := read_size((right - left, bottom - top))) is None:
        return None
    is_inside = left >= 0 and top >= 0 and right <= image.width and bottom <= image.height
    return templates.crop(*size, top, left, None if is_inside else _BLACK)


def _read_expand(image: Image.Image, border: object = 0, fill: object = 0) -> BoundCall | None:
    sides = border if isinstance(border, tuple) else (border, border)
    sides = sides * 2 if len(sides) == 2 else sides
    if fill is None or not are_numbers(sides, 4, INTEGERS):
        return None
    left, top, right, bottom = map(int, sides)
    if (size := read_size((left + image.width + right, top + image.height + bottom))) is None:
        return None
    return templates.crop(*size, -top, -left, _read_border(image, fill), keeps_info=False)


def read_paste(image: Image.Image, canvas_size: Any, colour: Any, box: Any) -> BoundCall | None:
    """Read the pasting of `image` on a blank canvas."""
    box = (0, 0) if box is None else box
    if not (are_numbers(box, 2, int) or are_numbers(box, 4, int)):
        return None
    left, top, *ends = box
    if ends not in ([], [left + image.width, top + image.height]):
        return None
    width, height = canvas_size
    return templates.crop(height, width, -top, -left, _read_border(image, colour))


@lru_cache
def _make_resize(filter: Any, has_region: bool) -> Template:
    region = ARGUMENTS[2:6] * has_region
    resize = d.Resize(ARGUMENTS[0], ARGUMENTS[1], d.Resampling(filter, "pillow"), region)
    return Template((resize,), f"{filter} region" if has_region else filter, reads_part=has_region)


def _read_resize(
    image: Image.Image,
    size: object,
    resample: Any = None,
    box: Any = None,
    reducing_gap: Any = None,
) -> BoundCall | None:
    filter = "bicubic" if resample is None else _FILTERS.get(resample)
    whole = 0, 0, *image.size
    result = read_size(size)
    box = whole if box is None else box
    if result is None or filter is None or not (box is whole or are_numbers(box, 4)):
        return None
    left, top, right, bottom = box if box is whole else map(np.float32, box)  # As Pillow holds it.
    if not (0 <= left < right <= image.width and 0 <= top < bottom <= image.height):
        return None
    height, width = float(bottom - top), float(right - left)
    shrinkage = max(height / result[0], width / result[1])
    if reducing_gap is not None and not (reducing_gap >= 1 and shrinkage < 1.999 * reducing_gap):
        return None  # Pillow would first reduce it by a whole factor.
    has_region = (left, top, right, bottom) != whole
    if not has_region and result == (height, width):
        return COPY
    if filter == "nearest":
        matrix = width / result[1], 0, left, 0, height / result[0], top
        return templates.warp(result, matrix, d.Sampling("nearest", "hard", _BLACK, "pillow"))
    if filter not in _INTERPOLATING and (height == result[0] or width == result[1]):
        return None  # Pillow would skip that pass.
    region = (top, left, height, width) if has_region else ()
    return bind(_make_resize(filter, has_region), *result, *region, size=result)


def _read_transform(
    image: Image.Image,
    size: object,
    method: Any,
    data: Any = None,
    resample: Any = Image.Resampling.NEAREST,
    fill: object = 1,
    fillcolor: object = None,
) -> BoundCall | None:
    filter: Any = _FILTERS.get(resample)
    result = read_size(size)
    if result is None or filter not in ("nearest", "bilinear", "bicubic"):
        return None
    if not are_numbers(data, _WARP_NUMBERS.get(method, -1)):
        return None
    border = _BLACK if fillcolor is None else _read_border(image, fillcolor)
    sampling = d.Sampling(filter, "hard", border, "pillow")
    return templates.warp(result, list(map(float, data)), sampling)


# In the order of `Image.Transpose`'s values.
_TRANSPOSES = {
    method: Template(shapes.SYMMETRIES[name], name, is_cheap=True)
    for method, name in enumerate(("h", "v", "r90", "r180", "r270", "t", "hvt"))
}


def _read_transpose(image: Image.Image, method: object) -> BoundCall | None:
    if not isinstance(method, int) or (template := _TRANSPOSES.get(method)) is None:
        return None
    return BoundCall(template, size=image.size if type(template.reading[0]) is d.Warp else None)


_TO_MODE = {
    mode: BoundCall(Template((d.Grey(channels, "pillow"),), mode, is_cheap=True))
    for mode, channels in (("L", 1), ("RGB", 3))
}


def _read_convert(image: Image.Image, mode: Any = None) -> BoundCall | None:
    return COPY if mode == image.mode else _TO_MODE.get(mode)


_TABLE = Template((d.ArgumentTable(),), is_cheap=True)


def read_point(image: Image.Image, lut: Any, mode: Any = None) -> BoundCall | None:
    if mode is not None or type(lut) not in (list, tuple) or len(lut) != 256 * len(image.mode):
        return None
    try:
        return BoundCall(_TABLE, bytes(lut))
    except (TypeError, ValueError):  # It has floats, or values that Pillow clips.
        if not are_numbers(lut, len(lut)):
            return None
    return BoundCall(_TABLE, bytes(min(max(round(entry), 0), 255) for entry in lut))


_BLUR = Template((d.BoxBlur(_AMOUNT),))


def _read_filter(image: Image.Image, filter: Any) -> BoundCall | None:
    filter = filter() if filter is ImageFilter.GaussianBlur else filter
    radius = filter.radius if type(filter) is ImageFilter.GaussianBlur else None
    if not (isinstance(radius, int | float) and 0 <= radius <= _MAX_RADIUS):
        return None
    return bind(_BLUR, radius) if radius else COPY


_KEEP_INFO = ("Color", "Sharpness")
SOLARIZE = Template((d.Solarize(_AMOUNT),))
POSTERIZE = Template((d.Posterize(_AMOUNT),))
AUTOCONTRAST = BoundCall(Template((d.AutoContrast(),)))
EQUALIZE = BoundCall(Template((d.Equalize(),)))
ENHANCERS = {
    name: Template((colours.adjust(quality, _AMOUNT, "pillow"),), keeps_info=name in _KEEP_INFO)
    for name, quality in colours.ENHANCERS.items()
}


def _read_solarize(image: Image.Image, threshold: Any = 128) -> BoundCall | None:
    return bind(SOLARIZE, math.ceil(threshold)) if are_numbers([threshold], 1) else None


def _read_posterize(image: Image.Image, bits: object) -> BoundCall | None:
    return bind(POSTERIZE, bits) if type(bits) is int and 1 <= bits <= 8 else None


def read_enhance(name: str, image: Image.Image, factor: object) -> BoundCall | None:
    """Read `enhance` of the `ImageEnhance` class of that name."""
    return bind(ENHANCERS[name], factor) if are_numbers([factor], 1) else None


def _read_exif_transpose(image: Image.Image) -> BoundCall | None:
    """Without metadata it only copies, but it would load the pixels first."""
    has_metadata = any(word in str(key).lower() for key in image.info for word in ("exif", "xmp"))
    return None if has_metadata or vars(image).get("_exif") else COPY


# Pillow's `rotate`, `ImageOps.mirror`, `flip` and `fit`, and torchvision's other geometric
# functions, only call these methods, and so need no readers of their own.
METHODS: dict[str, Reader] = {
    "convert": _read_convert,
    "copy": lambda image: COPY,
    "crop": _read_crop,
    "filter": _read_filter,
    "resize": _read_resize,
    "transform": _read_transform,
    "transpose": _read_transpose,
}
FUNCTIONS: dict[str, Reader] = {  # Of `ImageOps`.
    "autocontrast": lambda image: AUTOCONTRAST,
    "equalize": lambda image: EQUALIZE,
    "exif_transpose": _read_exif_transpose,
    "expand": _read_expand,
    "invert": lambda image: bind(SOLARIZE, 0),
    "posterize": _read_posterize,
    "solarize": _read_solarize,
}
