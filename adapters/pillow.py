"""Readers of Pillow's methods and functions, and of torchvision's functions on PIL images.

A reader takes the image and the call's arguments, and looks only at the image's size and mode. It
returns None for anything unusual, and the library then does the work or raises its own error.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.expressions import HEIGHT, WIDTH, argument

_INTEGERS, _REALS = (int, np.integer), (int, float, np.integer, np.floating)
_MAX_VALUE, _MAX_PIXELS, _MAX_RADIUS = 1 << 14, 1 << 26, 32
_FILTERS = {each.value: each.name.lower() for each in Image.Resampling}
_INTERPOLATING = ("box", "bilinear", "hamming", "bicubic", "lanczos")  # These keep a 1:1 axis.
_A = [argument(number) for number in range(8)]


@dataclass(frozen=True, eq=False)
class Template:
    """A reading whose numbers are run-time arguments, so that one program serves many calls."""

    reading: d.Reading
    kind: str = ""  # Calls of one function and one kind share a parity check.
    is_cheap: bool = False  # Pillow does it in less time than converting its pixels takes.
    keeps_info: bool = True


class PillowCall(NamedTuple):
    template: Template
    arguments: bytes = b""
    size: d.Size = None  # The result's height and width, if they differ from the input's.


Reader = Callable[..., PillowCall | None]

COPY = PillowCall(Template((), is_cheap=True))


def _bind(template: Template, *numbers: Any, size: d.Size = None) -> PillowCall:
    return PillowCall(template, struct.pack(f"{len(numbers)}d", *numbers), size)


def _are(values: Any, count: int, types: Any = _REALS) -> bool:
    """Whether `values` is a sequence of `count` numbers of moderate size."""
    if type(values) not in (tuple, list) or len(values) != count:
        return False
    return all(isinstance(each, types) and -_MAX_VALUE < each < _MAX_VALUE for each in values)


def _read_size(size: Any) -> d.Size:
    if not _are(size, 2, _INTEGERS) or min(size) < 1:
        return None
    height, width = int(size[1]), int(size[0])
    limit = min(Image.MAX_IMAGE_PIXELS or _MAX_PIXELS, _MAX_PIXELS)
    return (height, width) if height * width <= limit else None


def _read_colour(image: Image.Image, colour: Any) -> tuple[float, ...]:
    pixel: Any = Image.new(image.mode, (1, 1), colour).getpixel((0, 0))
    return pixel if isinstance(pixel, tuple) else (pixel,)


@lru_cache(maxsize=64)
def _make_crop(fill: tuple[float, ...] | None, keeps_info: bool = True) -> Template:
    crop = d.Crop(d.Box(_A[0], _A[1], _A[2], _A[3]), d.Border(fill=fill) if fill else None)
    return Template((crop,), "padded" if fill else "", is_cheap=True, keeps_info=keeps_info)


def _read_crop(image: Image.Image, box: Any = None) -> PillowCall | None:
    if box is None:
        return COPY
    if not _are(box, 4):
        return None
    left, top, right, bottom = map(int, map(round, box))
    if (size := _read_size((right - left, bottom - top))) is None:
        return None
    is_inside = left >= 0 and top >= 0 and right <= image.width and bottom <= image.height
    return _bind(_make_crop(None if is_inside else (0,)), *size, top, left, size=size)


def _read_expand(image: Image.Image, border: Any = 0, fill: Any = 0) -> PillowCall | None:
    sides = border if isinstance(border, tuple) else (border, border)
    sides = sides * 2 if len(sides) == 2 else sides
    if fill is None or not _are(sides, 4, _INTEGERS):
        return None
    left, top, right, bottom = map(int, sides)
    if (size := _read_size((left + image.width + right, top + image.height + bottom))) is None:
        return None
    return _bind(_make_crop(_read_colour(image, fill), False), *size, -top, -left, size=size)


def _read_pad(
    image: Image.Image, padding: Any, fill: Any = 0, padding_mode: Any = "constant"
) -> PillowCall | None:
    sides = [padding] if type(padding) is int else padding
    fill = [fill or 0] * len(image.mode) if fill is None or type(fill) is int else fill
    if padding_mode != "constant" or not _are(fill, len(image.mode), int):
        return None
    is_valid = len(sides) in (1, 2, 4) and min(sides) >= 0
    return _read_expand(image, tuple(sides * 4)[:4], tuple(fill)) if is_valid else None


@lru_cache
def _make_resize(filter: Any, has_region: bool) -> Template:
    resize = d.Resize(_A[0], _A[1], d.Resampling(filter, "pillow"), tuple(_A[2:6]) * has_region)
    return Template((resize,), f"{filter} region" if has_region else filter)


@lru_cache(maxsize=64)
def _make_warp(filter: Any, fill: tuple[float, ...]) -> Template:
    warp = d.Warp(_A[0], _A[1], tuple(_A[2:8]), filter, border=d.Border(fill=fill))
    return Template((warp,), filter, is_cheap=filter == "nearest")


def _read_resize(
    image: Image.Image, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> PillowCall | None:
    filter = "bicubic" if resample is None else _FILTERS.get(resample)
    whole, result = (0, 0, *image.size), _read_size(size)
    box = whole if box is None else box
    if result is None or filter is None or not (box is whole or _are(box, 4)):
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
        return _bind(_make_warp(filter, (0,)), *result, *matrix, size=result)
    if filter not in _INTERPOLATING and (height == result[0] or width == result[1]):
        return None  # Pillow would skip that pass.
    region = (top, left, height, width) if has_region else ()
    return _bind(_make_resize(filter, has_region), *result, *region, size=result)


def _read_transform(
    image: Image.Image,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = Image.Resampling.NEAREST,
    fill: Any = 1,
    fillcolor: Any = None,
) -> PillowCall | None:
    filter, result = _FILTERS.get(resample), _read_size(size)
    if result is None or filter not in ("nearest", "bilinear", "bicubic"):
        return None
    if method != Image.Transform.AFFINE or not _are(data, 6):
        return None
    matrix = list(map(float, data))
    reach = max(map(abs, matrix[:2] + matrix[3:5])) * sum(result) + max(map(abs, matrix[2::3]))
    if reach >= 1 << 15:  # Pillow would leave its fixed-point arithmetic.
        return None
    colour = (0,) if fillcolor is None else _read_colour(image, fillcolor)
    return _bind(_make_warp(filter, colour), *result, *matrix, size=result)


_TRANSPOSES = {
    Image.Transpose[name]: Template(reading, name, is_cheap=True)
    for name, reading in {
        "FLIP_LEFT_RIGHT": (d.Flip(False),),
        "FLIP_TOP_BOTTOM": (d.Flip(True),),
        "ROTATE_180": (d.Flip(False), d.Flip(True)),
        "ROTATE_90": (d.Warp(WIDTH, HEIGHT, (0, -1, WIDTH, 1, 0, 0)),),
        "ROTATE_270": (d.Warp(WIDTH, HEIGHT, (0, 1, 0, -1, 0, HEIGHT)),),
        "TRANSPOSE": (d.Warp(WIDTH, HEIGHT, (0, 1, 0, 1, 0, 0)),),
        "TRANSVERSE": (d.Warp(WIDTH, HEIGHT, (0, -1, WIDTH, -1, 0, HEIGHT)),),
    }.items()
}


def _read_transpose(image: Image.Image, method: Any) -> PillowCall | None:
    if (
        not isinstance(method, int)
        or (template := _TRANSPOSES.get(Image.Transpose(method))) is None
    ):
        return None
    return PillowCall(template, size=image.size if type(template.reading[0]) is d.Warp else None)


_TO_MODE = {
    mode: PillowCall(Template((d.Grey(channels, "pillow"),), mode, is_cheap=True))
    for mode, channels in (("L", 1), ("RGB", 3))
}
_TO_GREY_RGB = PillowCall(Template((d.Grey(3, "pillow"),), "RGB", keeps_info=False))


def _read_convert(image: Image.Image, mode: Any = None) -> PillowCall | None:
    return COPY if mode == image.mode else _TO_MODE.get(mode)


def _read_to_grayscale(image: Image.Image, num_output_channels: Any = 1) -> PillowCall | None:
    return _TO_GREY_RGB if num_output_channels == 3 else None  # Otherwise it just calls `convert`.


_TABLE = Template((d.ArgumentTable(),), is_cheap=True)


def _read_point(image: Image.Image, lut: Any, mode: Any = None) -> PillowCall | None:
    if mode is not None or type(lut) not in (list, tuple) or len(lut) != 256 * len(image.mode):
        return None
    try:
        return PillowCall(_TABLE, bytes(lut))
    except (TypeError, ValueError):  # It has floats, or values that Pillow clips.
        is_valid = _are(lut, len(lut))
    return (
        PillowCall(_TABLE, bytes(min(max(round(it), 0), 255) for it in lut)) if is_valid else None
    )


_BLUR = Template((d.BoxBlur(_A[0]),))


def _read_filter(image: Image.Image, filter: Any) -> PillowCall | None:
    filter = filter() if filter is ImageFilter.GaussianBlur else filter
    radius = filter.radius if type(filter) is ImageFilter.GaussianBlur else None
    if not (isinstance(radius, int | float) and 0 <= radius <= _MAX_RADIUS):
        return None
    return _bind(_BLUR, radius) if radius else COPY


_SOLARIZE, _POSTERIZE = Template((d.Solarize(_A[0]),)), Template((d.Posterize(_A[0]),))
_AUTOCONTRAST, _EQUALIZE = Template((d.AutoContrast(),)), Template((d.Equalize(),))
_HUE = Template((d.TurnHue(_A[0], "pillow"),), keeps_info=False)
_ENHANCEMENTS = {
    "Brightness": Template((d.Scale(_A[0]),), keeps_info=False),
    "Color": Template((d.Enhance("saturation", _A[0], "pillow"),)),
    "Contrast": Template((d.Enhance("contrast", _A[0], "pillow"),), keeps_info=False),
    "Sharpness": Template((d.Enhance("sharpness", _A[0], "pillow"),)),
}


def _read_solarize(image: Image.Image, threshold: Any = 128) -> PillowCall | None:
    return _bind(_SOLARIZE, math.ceil(threshold)) if _are([threshold], 1) else None


def _read_posterize(image: Image.Image, bits: Any) -> PillowCall | None:
    return _bind(_POSTERIZE, bits) if type(bits) is int and 1 <= bits <= 8 else None


def read_enhance(name: str, image: Image.Image, factor: Any) -> PillowCall | None:
    """Read `enhance` of the `ImageEnhance` class of that name."""
    return _bind(_ENHANCEMENTS[name], factor) if _are([factor], 1) else None


def _read_adjust(name: str, keyword: str, image: Any, *factor: Any, **named: Any) -> Any:
    factor += (named.pop(keyword),) if keyword in named else ()
    return None if named else read_enhance(name, image, *factor)


def _read_hue(image: Image.Image, hue_factor: Any) -> PillowCall | None:
    is_valid = isinstance(hue_factor, int | float) and -0.5 <= hue_factor <= 0.5
    return _bind(_HUE, hue_factor) if is_valid and image.mode == "RGB" else None


def _read_exif_transpose(image: Image.Image) -> PillowCall | None:
    """Without metadata it only copies, but it would load the pixels first."""
    has_metadata = any(it in str(key).lower() for key in image.info for it in ("exif", "xmp"))
    return None if has_metadata or vars(image).get("_exif") else COPY


# Pillow's `rotate`, `ImageOps.mirror`, `flip` and `fit`, and torchvision's other geometric
# functions, only call these methods, and so need no readers of their own.
METHODS: dict[str, Reader] = {
    "convert": _read_convert,
    "copy": lambda image: COPY,
    "crop": _read_crop,
    "filter": _read_filter,
    "point": _read_point,
    "resize": _read_resize,
    "transform": _read_transform,
    "transpose": _read_transpose,
}
_TONES: dict[str, Reader] = {
    "autocontrast": lambda image: PillowCall(_AUTOCONTRAST),
    "equalize": lambda image: PillowCall(_EQUALIZE),
    "invert": lambda image: _bind(_SOLARIZE, 0),
    "posterize": _read_posterize,
    "solarize": _read_solarize,
}
_FUNCTIONAL: dict[str, Reader] = {
    **{name: reader for name, reader in _TONES.items() if name != "solarize"},
    "adjust_brightness": partial(_read_adjust, "Brightness", "brightness_factor"),
    "adjust_contrast": partial(_read_adjust, "Contrast", "contrast_factor"),
    "adjust_hue": _read_hue,
    "adjust_saturation": partial(_read_adjust, "Color", "saturation_factor"),
    "adjust_sharpness": partial(_read_adjust, "Sharpness", "sharpness_factor"),
    "pad": _read_pad,
    "rgb_to_grayscale": _read_to_grayscale,
    "solarize": lambda image, threshold: _read_solarize(image, threshold),
    "to_grayscale": _read_to_grayscale,
}
FUNCTIONS: dict[str, dict[str, Reader]] = {
    "PIL.ImageOps": _TONES | {"exif_transpose": _read_exif_transpose, "expand": _read_expand},
    "torchvision.transforms.functional": _FUNCTIONAL,
    "torchvision.transforms.v2.functional": _FUNCTIONAL,
}
ENHANCERS = tuple(_ENHANCEMENTS)
