"""Readers of the functions in which torchvision's transforms end, once they have drawn.

A reader returns None, or raises, for anything unusual. The library then does the work, or raises
its own error. Crops and flips need no readers, as they only slice and flip the image.
"""

import sys
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple, get_args

import torch
from PIL import Image

from ffcv_bridge.adapters import pillow, templates
from ffcv_bridge.adapters.colours import ENHANCERS, Quality, adjust, compress_as_jpeg
from ffcv_bridge.adapters.templates import ARGUMENTS, BoundCall, Template, are_numbers, bind
from ffcv_bridge.adapters.torchvision.geometry import resize
from ffcv_bridge.adapters.torchvision.settings import (
    choose_arithmetic,
    choose_border,
    choose_sampling,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import InputSpec

_GEOMETRY = "torchvision.transforms.v2.functional._geometry"
_DTYPES = {torch.uint8: "uint8", torch.float32: "float32"}
_MAX_BLUR = 255
_FIRST, _SECOND, _THIRD = ARGUMENTS[:3]


class TensorImage(NamedTuple):
    """What a reader may know about a tensor."""

    given: InputSpec
    size: tuple[int, int]
    is_v2: bool

    @classmethod
    def describe(cls, tensor: torch.Tensor, is_v2: bool) -> "TensorImage":
        channels, height, width = tensor.shape[-3:]
        if tensor.dtype not in _DTYPES or channels not in (1, 3):
            raise d.Declined("kernels take uint8 and float32 tensors of one or three channels")
        return cls(_make_spec(_DTYPES[tensor.dtype], channels), (height, width), is_v2)

    @property
    def arithmetic(self) -> d.Arithmetic:
        return choose_arithmetic(self.given, self.is_v2)


Reader = Callable[..., BoundCall | None]


@lru_cache
def _make_spec(dtype: str, channels: int) -> InputSpec:
    return InputSpec("tensor", dtype, channels)


def _freeze(fill: object) -> Hashable:
    return tuple(fill) if isinstance(fill, list) else fill


def _read_v1_resize(
    image: TensorImage, size: Any, interpolation: object = "bilinear", antialias: object = True
) -> BoundCall | None:
    if not are_numbers(size, 2, int) or min(size) < 1 or tuple(size) == image.size:
        return None
    if image.size[1] == size[1] == 1:  # torch 2.14 repeats the first row.
        return None
    template = _make_resize(image.given, image.is_v2, interpolation, bool(antialias))
    return bind(template, *size, size=tuple(size))


@lru_cache
def _make_resize(given: InputSpec, is_v2: bool, interpolation: object, antialias: bool) -> Template:
    description = resize(_FIRST, _SECOND, interpolation, given, is_v2, antialias)
    assert isinstance(description, d.Resize)
    return Template((description,), str(description.resampling), is_cheap=description.copies_pixels)


def _read_v2_resize(
    image: TensorImage,
    size: object,
    interpolation: object = "bilinear",
    max_size: object = None,
    antialias: object = True,
) -> BoundCall | None:
    size = sys.modules[_GEOMETRY]._compute_resized_output_size(image.size, size, max_size)
    return _read_v1_resize(image, size, interpolation, antialias)


_find_border = lru_cache(maxsize=64)(choose_border)
_find_sampling = lru_cache(maxsize=64)(choose_sampling)


def _list_sides(padding: Any) -> Any:
    """Return the padding as left, top, right, bottom."""
    sides = [padding] if type(padding) is int else padding
    return (sides * 4)[:4] if len(sides) in (1, 2, 4) else None


def _read_v1_pad(
    image: TensorImage, padding: object, fill: object = 0, padding_mode: object = "constant"
) -> BoundCall | None:
    if isinstance(fill, list | tuple) or not any(_list_sides(padding)):  # It keeps the layout.
        return None
    border = _find_border(padding_mode, fill, image.given)
    return templates.pad(image.size, _list_sides(padding), border)


def _read_v2_pad(
    image: TensorImage, torch_padding: Any, fill: object, padding_mode: object
) -> BoundCall | None:
    left, right, top, bottom = torch_padding
    if isinstance(fill, list | tuple) and (padding_mode, len(fill)) != ("constant", 3):
        return None
    border = _find_border(padding_mode, _freeze(fill), image.given)
    sides = left, top, right, bottom
    return templates.pad(image.size, sides, border) if any(sides) else None


def _read_pillow_pad(
    image: Image.Image, padding: object, fill: Any = 0, padding_mode: object = "constant"
) -> BoundCall | None:
    is_usual = fill is None or type(fill) is int
    if padding_mode == "constant" and not (is_usual or len(fill) == len(image.mode)):
        return None
    border = _find_border(padding_mode, _freeze(fill), _make_spec("uint8", len(image.mode)))
    return templates.pad(image.size[::-1], _list_sides(padding), border, keeps_info=False)


def _warp(
    image: TensorImage, matrix: Any, size: Any, interpolation: object, fill: object
) -> BoundCall | None:
    """torchvision's `matrix` takes positions from the result's centre to the image's."""
    height, width = size
    xx, xy, x, yx, yy, y = matrix
    x += (image.size[1] - xx * width - xy * height) / 2
    y += (image.size[0] - yx * width - yy * height) / 2
    sampling = _find_sampling(interpolation, _freeze(fill), image.given)
    return templates.warp((height, width), (xx, xy, x, yx, yy, y), sampling)


def _read_v1_affine(
    image: TensorImage, matrix: object, interpolation: object = "nearest", fill: object = None
) -> BoundCall | None:
    return _warp(image, matrix, image.size, interpolation, fill)


def _read_v1_rotate(
    image: TensorImage,
    matrix: object,
    interpolation: object = "nearest",
    expand: object = False,
    fill: object = None,
) -> BoundCall | None:
    """v2 ends here too, once it has its matrix."""
    library = sys.modules[_GEOMETRY if image.is_v2 else "torchvision.transforms._functional_tensor"]
    size = library._compute_affine_output_size(matrix, *image.size[::-1])[::-1] if expand else None
    return _warp(image, matrix, size or image.size, interpolation, fill)


def _find_v2_matrix(image: TensorImage, center: Any, *settings: object) -> list[float]:
    height, width = image.size
    offset = [0.0, 0.0] if center is None else [center[0] - width / 2, center[1] - height / 2]
    return sys.modules[_GEOMETRY]._get_inverse_affine_matrix(offset, *settings)


def _read_v2_affine(
    image: TensorImage,
    angle: object,
    translate: object,
    scale: object,
    shear: object,
    interpolation: object = "nearest",
    fill: object = None,
    center: object = None,
) -> BoundCall | None:
    parse = sys.modules[_GEOMETRY]._affine_parse_args
    angle, translate, shear, center = parse(angle, translate, scale, shear, center=center)
    matrix = _find_v2_matrix(image, center, angle, list(map(float, translate)), scale, shear)
    return _warp(image, matrix, image.size, interpolation, fill)


def _read_v2_rotate(
    image: TensorImage,
    angle: Any,
    interpolation: object = "nearest",
    expand: object = False,
    center: Any = None,
    fill: object = None,
) -> BoundCall | None:
    if angle % 90 == 0:  # It may transpose instead.
        return None
    matrix = _find_v2_matrix(image, center, -(angle % 360), [0.0, 0.0], 1.0, [0.0, 0.0])
    return _read_v1_rotate(image, matrix, interpolation, expand, fill)


def _read_v1_perspective(
    image: TensorImage,
    perspective_coeffs: object,
    interpolation: object = "bilinear",
    fill: object = None,
) -> BoundCall | None:
    sampling = _find_sampling(interpolation, _freeze(fill), image.given)
    return templates.warp(image.size, perspective_coeffs, sampling)


def _read_v2_perspective(
    image: TensorImage,
    startpoints: object,
    endpoints: object,
    interpolation: object = "bilinear",
    fill: object = None,
    coefficients: object = None,
) -> BoundCall | None:
    matrix = sys.modules[_GEOMETRY]._perspective_coefficients(startpoints, endpoints, coefficients)
    return _read_v1_perspective(image, matrix, interpolation, fill)


def _read_adjustment(
    quality: Quality, image: TensorImage, *factor: Any, **named: Any
) -> BoundCall | None:
    (amount,) = (*factor, named.pop(f"{quality}_factor")) if named else factor
    low, high = (-0.5, 0.5) if quality == "hue" else (0, float("inf"))
    if named or not (are_numbers([amount], 1, (int, float)) and low <= amount <= high):
        return None
    is_unchanged = image.given.channels == 1 and quality in ("hue", "saturation")
    if is_unchanged or (quality == "sharpness" and min(image.size) <= 2):
        return None  # The library returns its input.
    return bind(_make_adjustment(quality, image.arithmetic), amount)


@lru_cache
def _make_adjustment(quality: Quality, arithmetic: d.Arithmetic) -> Template:
    return Template((adjust(quality, _FIRST, arithmetic),), arithmetic)


@lru_cache
def _make_grey(channels: int, arithmetic: d.Arithmetic) -> BoundCall:
    return BoundCall(Template((d.Grey(channels, arithmetic),), f"{channels} {arithmetic}"))


def _read_grayscale(image: TensorImage, num_output_channels: Any = 1) -> BoundCall | None:
    is_valid = image.given.channels == 3 and num_output_channels in (1, 3)
    return _make_grey(int(num_output_channels), image.arithmetic) if is_valid else None


def _read_solarize(image: TensorImage, threshold: Any) -> BoundCall | None:
    white = 1 if image.given.is_float else 255
    is_valid = are_numbers([threshold], 1) and 0 <= threshold <= white
    return bind(pillow.SOLARIZE, threshold) if is_valid else None


def _read_posterize(image: TensorImage, bits: object) -> BoundCall | None:
    is_valid = type(bits) is int and 1 <= bits < 8 and not image.given.is_float
    return bind(pillow.POSTERIZE, bits) if is_valid else None


_INVERT = BoundCall(Template((d.Solarize(),)))
_BLUR = Template((d.GaussianBlur(_FIRST, _SECOND, _THIRD),))
_PERMUTATION = Template((d.PickChannels(_FIRST, _SECOND, _THIRD),))


def _read_blur(image: TensorImage, kernel_size: Any, sigma: Any = None) -> BoundCall | None:
    sides = [kernel_size] * 2 if type(kernel_size) is int else kernel_size
    sigmas = [sigma] if isinstance(sigma, int | float) else sigma
    if not (are_numbers(sides, 2, int) and are_numbers((list(sigmas) * 2)[-2:], 2)):
        return None
    width, height = sides
    fits = 0 < min(sides) <= max(sides) <= _MAX_BLUR and width * height % 2
    fits = fits and height // 2 < image.size[0] and width // 2 < image.size[1]
    is_round = len(sigmas) <= 2 and sigmas[0] == sigmas[-1] > 0
    return bind(_BLUR, sigmas[0], height, width) if fits and is_round else None


def _read_permutation(image: TensorImage, permutation: Any) -> BoundCall | None:
    order = permutation.tolist() if isinstance(permutation, torch.Tensor) else permutation
    is_valid = image.given.channels == 3 and are_numbers(order, 3, int) and set(order) <= {0, 1, 2}
    return bind(_PERMUTATION, *order) if is_valid else None


def _read_jpeg(image: TensorImage, quality: object) -> BoundCall | None:
    is_valid = type(quality) is int and 1 <= quality <= 100 and not image.given.is_float
    return bind(_make_jpeg(image.given), quality) if is_valid else None


@lru_cache
def _make_jpeg(given: InputSpec) -> Template:
    return Template(compress_as_jpeg(_FIRST, given))


_ON_VALUES: dict[str, Reader] = {
    **{f"adjust_{quality}": partial(_read_adjustment, quality) for quality in get_args(Quality)},
    "autocontrast": lambda image: pillow.AUTOCONTRAST,
    "equalize": lambda image: None if image.given.is_float else pillow.EQUALIZE,
    "gaussian_blur": _read_blur,
    "invert": lambda image: _INVERT,
    "posterize": _read_posterize,
    "rgb_to_grayscale": _read_grayscale,
    "solarize": _read_solarize,
}
V1: dict[str, Reader] = _ON_VALUES | {
    "affine": _read_v1_affine,
    "pad": _read_v1_pad,
    "perspective": _read_v1_perspective,
    "resize": _read_v1_resize,
    "rotate": _read_v1_rotate,
}
V2: dict[str, Reader] = {f"{name}_image": reader for name, reader in _ON_VALUES.items()} | {
    "_pad_with_scalar_fill": _read_v2_pad,
    "_pad_with_vector_fill": _read_v2_pad,
    "affine_image": _read_v2_affine,
    "jpeg_image": _read_jpeg,
    "permute_channels_image": _read_permutation,
    "perspective_image": _read_v2_perspective,
    "resize_image": _read_v2_resize,
    "rotate_image": _read_v2_rotate,
}

_HUE = Template((adjust("hue", _FIRST, "pillow"),), keeps_info=False)
_TO_GREY_RGB = BoundCall(Template((d.Grey(3, "pillow"),), keeps_info=False))


def _read_pillow_hue(image: Image.Image, hue_factor: object) -> BoundCall | None:
    is_valid = isinstance(hue_factor, int | float) and -0.5 <= hue_factor <= 0.5
    return bind(_HUE, hue_factor) if is_valid and image.mode == "RGB" else None


def _read_pillow_grayscale(image: Image.Image, num_output_channels: object) -> BoundCall | None:
    return _TO_GREY_RGB if num_output_channels == 3 else None  # Otherwise it just calls `convert`.


def _read_enhancer(
    name: str, image: Image.Image, *factor: object, **named: Any
) -> BoundCall | None:
    keyword = f"{ENHANCERS[name]}_factor"
    factor += (named.pop(keyword),) if keyword in named else ()
    return None if named else pillow.read_enhance(name, image, *factor)


# v1's functions for PIL images, which v2 calls too. The others only call Pillow's.
ON_IMAGES: dict[str, pillow.Reader] = {
    **{f"adjust_{quality}": partial(_read_enhancer, name) for name, quality in ENHANCERS.items()},
    "adjust_hue": _read_pillow_hue,
    "pad": _read_pillow_pad,
    "to_grayscale": _read_pillow_grayscale,
}
