"""Readers of the functions in which albumentations' geometric transforms end, once they have drawn.

Each takes the image's spec and size, and then the function's other arguments. It returns None, or
raises, for anything unusual.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from ffcv_bridge.adapters import shapes, templates
from ffcv_bridge.adapters.albumentations import geometry, resizes
from ffcv_bridge.adapters.settings import Setting
from ffcv_bridge.adapters.templates import ARGUMENTS, COPY, INTEGERS, BoundCall, Template
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import InputSpec

Size = tuple[int, int]
Reader = Callable[..., BoundCall | None]

# These transforms do nothing to an image but call the functions below, and never read its pixels.
TRANSFORMS = frozenset(
    {
        *("Affine", "AtLeastOneBBoxRandomCrop", "BBoxSafeRandomCrop", "CenterCrop", "Crop"),
        *("CropNonEmptyMaskIfExists", "D4", "HorizontalFlip", "LongestMaxSize", "Pad"),
        *("PadIfNeeded", "RandomCrop", "RandomCropFromBorders", "RandomCropNearBBox"),
        *("RandomResizedCrop", "RandomRotate90", "RandomScale", "RandomSizedBBoxSafeCrop"),
        *("RandomSizedCrop", "Resize", "Rotate", "SafeRotate", "ShiftScaleRotate"),
        *("SmallestMaxSize", "SquareSymmetry", "Transpose", "VerticalFlip"),
    }
)
_TURNS = [Template(reading, name) for name, reading in shapes.ROTATIONS.items()]
_TRANSPOSE = Template(shapes.SYMMETRIES["t"])


@lru_cache(maxsize=64, typed=True)
def _find_border(mode: object, fill: object, given: InputSpec) -> d.Border:
    return geometry.choose_border(Setting("border_mode", mode), Setting("fill", fill), given)


def _read_crop(
    given: InputSpec, size: Size, x_min: int, y_min: int, x_max: int, y_max: int
) -> BoundCall | None:
    is_valid = templates.are_numbers((x_min, y_min, x_max, y_max), 4, INTEGERS)
    if not (is_valid and 0 <= x_min < x_max <= size[1] and 0 <= y_min < y_max <= size[0]):
        return None
    return templates.crop(int(y_max - y_min), int(x_max - x_min), y_min, x_min)


def _read_resize(
    given: InputSpec, size: Size, target_shape: Size, interpolation: int
) -> BoundCall | None:
    if given.is_float or not templates.are_numbers(target_shape[:2], 2, INTEGERS):
        return None
    height, width = map(int, target_shape[:2])
    if min(height, width) < 1:
        return None
    if (height, width) == size:
        return COPY
    template = _make_resize(interpolation, height > size[0] or width > size[1])
    return templates.bind(template, height, width, size=(height, width))


@lru_cache
def _make_resize(interpolation: int, grows: bool) -> Template:
    resampling = resizes.choose_resampling(Setting("interpolation", interpolation), grows)
    return Template((d.Resize(ARGUMENTS[0], ARGUMENTS[1], resampling),), resampling.filter)


def _read_pad(
    given: InputSpec,
    size: Size,
    h_pad_top: object,
    h_pad_bottom: object,
    w_pad_left: object,
    w_pad_right: object,
    border_mode: object,
    value: object,
) -> BoundCall | None:
    sides = w_pad_left, h_pad_top, w_pad_right, h_pad_bottom
    return templates.pad(size, sides, _find_border(border_mode, value, given))


def _read_warp(
    given: InputSpec,
    size: Size,
    matrix: np.ndarray,
    interpolation: int,
    fill: object,
    border_mode: object,
    output_shape: Size,
) -> BoundCall | None:
    """The matrix takes the source to the result, with a pixel's centre at its index."""
    if given.is_float:
        return None
    if np.allclose(matrix, np.eye(3)):
        return COPY
    (xx, xy, x), (yx, yy, y) = matrix[:2].tolist()
    if not (determinant := xx * yy - xy * yx):
        return None
    xx, xy, yx, yy = (entry / determinant for entry in (yy, -xy, -yx, xx))
    x, y = x + 0.5, y + 0.5
    inverse = xx, xy, 0.5 - xx * x - xy * y, yx, yy, 0.5 - yx * x - yy * y
    border = _find_border(border_mode, fill, given)
    sampling = geometry.choose_sampling(Setting("interpolation", interpolation), border)
    height, width = (round(side) for side in output_shape[:2])
    return templates.warp((height, width), inverse, sampling) if min(height, width) > 0 else None


def _read_turn(given: InputSpec, size: Size, factor: int) -> BoundCall:
    return BoundCall(_TURNS[factor % 4], size=size[::-1] if factor % 2 else size)


READERS: dict[str, Mapping[str, Reader]] = {
    "albucore.functions": {
        "hflip": lambda given, size: templates.MIRROR,
        "vflip": lambda given, size: templates.FLIP,
    },
    "albumentations.augmentations.crops.functional": {"crop": _read_crop},
    "albumentations.augmentations.geometric.functional": {
        "pad_with_params": _read_pad,
        "resize": _read_resize,
        "rot90": _read_turn,
        "transpose": lambda given, size: BoundCall(_TRANSPOSE, size=size[::-1]),
        "warp_affine": _read_warp,
    },
}
