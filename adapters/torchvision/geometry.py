"""Readers of torchvision's geometric transforms."""

import sys
from functools import cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import (
    decline,
    read_integer,
    read_integers,
    read_number,
    read_numbers,
    read_positive_range,
    read_range,
)
from ffcv_bridge.adapters.torchvision.settings import (
    V2,
    is_v2,
    read_border,
    read_interpolation,
    read_warp_style,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec


def resize(
    height: Value,
    width: Value,
    mode: object,
    given: InputSpec,
    v2: bool = False,
    antialias: object = True,
) -> d.Description:
    if given.kind != "pil":
        return d.Resize(height, width, _resample_tensors(mode, given, v2, antialias))
    filter = read_interpolation(mode, "nearest", "nearest-exact", "bilinear", "bicubic", "lanczos")
    if filter.startswith("nearest"):
        return d.Warp(height, width, (WIDTH / width, 0, 0, 0, HEIGHT / height, 0))
    return d.Resize(height, width, d.Resampling(filter, "pillow"))


def _resample_tensors(mode: object, given: InputSpec, v2: bool, antialias: object) -> d.Resampling:
    filter = read_interpolation(mode, "nearest", "bilinear", "bicubic")
    if filter == "nearest" or given.is_mask:
        return d.Resampling("torch_nearest", "float" if given.is_float else "opencv")
    if antialias:
        in_uint8 = v2 and not given.is_float and (filter == "bicubic" or _v2_resizes_in_uint8())
        return d.Resampling(filter, "torch" if in_uint8 else "float")
    if filter == "bilinear":
        return d.Resampling("plain_bilinear", "float")
    if v2 and not given.is_float:
        raise decline("bicubic uint8 tensors with antialias", antialias)
    return d.Resampling("plain_bicubic", "float")


@cache
def _v2_resizes_in_uint8() -> bool:
    """Whether v2's bilinear resize avoids floats, which depends on the release and on the CPU."""
    noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, 16, 16), np.uint8))
    resize = sys.modules[V2].Resize((7, 9), antialias=True)
    return not resize(noise).equal(resize(noise.float()).round().byte())


def read_ratio(transform: Any) -> tuple[float, float]:
    ratio = read_positive_range("ratio", transform.ratio)
    # v2 draws from `_log_ratio`, which its constructor computes once.
    if is_v2(transform) and not np.allclose(transform._log_ratio.exp().tolist(), ratio):
        raise Declined("its ratio was changed after construction, which v2 partly ignores")
    return ratio


def _resize_to(height: Value, width: Value, transform: Any, given: InputSpec) -> d.Reading:
    style = transform.interpolation, given, is_v2(transform), transform.antialias
    return (resize(height, width, *style),)


def _resize_sides(short: Value, long: Value, transform: object, given: InputSpec) -> d.Reading:
    is_wide = WIDTH > HEIGHT
    height, width = e.where(is_wide, short, long), e.where(is_wide, long, short)
    return _resize_to(height, width, transform, given)


def _read_resize(transform: Any, given: InputSpec) -> d.Reading:
    max_size = getattr(transform, "max_size", None)
    size = [] if transform.size is None else read_integers("size", transform.size, (1, 2), 1)
    if len(size) == 2:
        return _resize_to(size[0], size[1], transform, given)
    short: Value = e.minimum(HEIGHT, WIDTH)
    long = e.maximum(HEIGHT, WIDTH)
    if size:
        short, long = size[0], e.trunc(size[0] * long / short)
    if max_size is not None:
        limit = read_integer("max_size", max_size, minimum=1)
        is_capped = long > limit if size else True
        short, long = (
            e.where(is_capped, e.trunc(limit * short / long), short),
            e.where(is_capped, limit, long),
        )
    return _resize_sides(short, long, transform, given)


def _read_random_resize(transform: Any, given: InputSpec) -> d.Reading:
    low = read_integer("min_size", transform.min_size, minimum=1)
    short = e.integer(low, read_integer("max_size", transform.max_size, minimum=low + 1) - 1)
    long = e.trunc(short * e.maximum(HEIGHT, WIDTH) / e.minimum(HEIGHT, WIDTH))
    return _resize_sides(short, long, transform, given)


def _read_shortest_size(transform: Any, given: InputSpec) -> d.Reading:
    short = e.pick(read_integers("min_size", transform.min_size, None, minimum=1))
    scale = short / e.minimum(HEIGHT, WIDTH)
    if transform.max_size is not None:
        limit = read_integer("max_size", transform.max_size, minimum=1)
        scale = e.minimum(scale, limit / e.maximum(HEIGHT, WIDTH))
    return _resize_to(e.trunc(HEIGHT * scale), e.trunc(WIDTH * scale), transform, given)


def _draw_factor(name: str, limits: object) -> Expression:
    """Draw a factor for the image's sides, whose products v2 computes in float32 and truncates."""
    low, high = read_positive_range(name, limits)
    if low == high:  # The product would often be an integer, and float32 may fall short of it.
        raise decline(name, limits)
    return e.uniform(low, high)


def _read_scale_jitter(transform: Any, given: InputSpec) -> d.Reading:
    width, height = read_numbers("target_size", transform.target_size, (2,), minimum=1)
    scale = e.minimum(height / HEIGHT, width / WIDTH)
    scale *= _draw_factor("scale_range", transform.scale_range)
    return _resize_to(e.trunc(HEIGHT * scale), e.trunc(WIDTH * scale), transform, given)


def _read_zoom_out(transform: Any, given: InputSpec) -> d.Reading:
    factor = _draw_factor("side_range", transform.side_range)
    height, width = e.trunc(HEIGHT * factor), e.trunc(WIDTH * factor)
    top, left = (e.trunc(e.uniform(0, margin)) for margin in (height - HEIGHT, width - WIDTH))
    pad = d.Crop(d.Box(height, width, -top, -left), read_border(transform, given))
    return d.sometimes(read_number("p", transform.p), pad)


def _read_random_resized_crop(transform: Any, given: InputSpec) -> d.Reading:
    window = d.RandomWindow(read_range("scale", transform.scale, minimum=0), read_ratio(transform))
    return window, *_read_resize(transform, given)


def _read_center_crop(transform: Any, given: InputSpec) -> d.Reading:
    size = read_integers("size", transform.size, (1, 2), minimum=1)
    return (shapes.crop_or_pad_center(size[0], size[-1], d.Border()),)


def _read_padding(padding: object) -> list[int]:
    """Return the padding as left, top, right, bottom."""
    return (read_integers("padding", padding, (1, 2, 4), minimum=0) * 4)[:4]


def _read_pad(transform: Any, given: InputSpec) -> d.Reading:
    left, top, right, bottom = _read_padding(transform.padding)
    return (shapes.pad(top, bottom, left, right, read_border(transform, given)),)


def _read_random_crop(transform: Any, given: InputSpec) -> d.Reading:
    height, width = read_integers("size", transform.size, (2,), minimum=1)
    if not transform.padding and not transform.pad_if_needed:
        return (d.Crop(shapes.place_anywhere(height, width)),)
    border = read_border(transform, given)
    reading = []
    left, top, right, bottom = _read_padding(transform.padding or 0)
    if is_v2(transform):
        top, right = right, top  # v2 stores all four, as left, right, top, bottom.
    elif transform.pad_if_needed and border.mode != "constant":  # v1 pads in two steps.
        reading.append(shapes.pad(top, bottom, left, right, border))
        left = top = right = bottom = 0
    excess_y, excess_x = HEIGHT + (top + bottom - height), WIDTH + (left + right - width)

    def draw_offset(excess: Expression) -> Expression:
        """If the image is too small, torchvision pads both sides by the missing amount."""
        return e.integer(e.minimum(excess, 0), e.maximum(excess, 0))

    fits = True if transform.pad_if_needed else e.minimum(excess_y, excess_x) > -1
    box = d.Box(height, width, draw_offset(excess_y) - top, draw_offset(excess_x) - left, fits)
    return *reading, d.Crop(box, border)


def _read_flip(transform: Any, given: InputSpec) -> d.Reading:
    flip = d.Flip(type(transform).__name__ == "RandomVerticalFlip")
    return d.sometimes(read_number("p", transform.p), flip)


def _read_center(transform: Any) -> shapes.Pair:
    if transform.center is None:
        return shapes.MIDDLE
    x, y = read_numbers("center", transform.center, (2,))
    return x, y


def _read_rotation(transform: Any, given: InputSpec) -> d.Reading:
    inverse = shapes.invert_rotation(e.uniform(*read_range("degrees", transform.degrees)))
    if given.kind == "pil":  # Pillow rounds to 15 decimals, which makes right angles exact.
        cosine, sine = (round(entry * 1e15) / 1e15 for entry in inverse[::2])
        inverse = cosine, -sine, sine, cosine
    style = read_warp_style(transform, given)
    if not transform.expand:
        return (shapes.warp(inverse, _read_center(transform), **style),)
    if transform.center is not None:
        raise decline("expand=True with center", transform.center)
    cosine, sine = abs(inverse[0]), abs(inverse[2])
    slack = 1e-9 if given.kind == "pil" else 1e-4
    # Right angles are done by transposing, except in v1 on tensors.
    is_right_angle = cosine * sine < (1e-12 if given.kind == "pil" or is_v2(transform) else 0)

    def expand(side: Expression, other: Expression) -> Expression:
        reach = side * cosine + other * sine
        ends = e.ceil((side + reach) / 2 - slack) - e.floor((side - reach) / 2 + slack)
        return e.where(is_right_angle, round(reach), ends)

    size = expand(WIDTH, HEIGHT), expand(HEIGHT, WIDTH)
    shift = (size[0] - WIDTH) / 2, (size[1] - HEIGHT) / 2
    return (shapes.warp(inverse, shift=shift, size=size, **style),)


def _read_affine(transform: Any, given: InputSpec) -> d.Reading:
    angle = e.uniform(*read_range("degrees", transform.degrees))
    scale = e.uniform(*read_positive_range("scale", transform.scale or (1, 1)))
    x, y = read_numbers("translate", transform.translate or (0, 0), (2,), minimum=0)
    shift = round(e.uniform(-x, x) * WIDTH), round(e.uniform(-y, y) * HEIGHT)
    shears = [*read_numbers("shear", transform.shear or (0, 0), (2, 4)), 0, 0]
    slope_x, slope_y = e.tan(e.uniform(*shears[:2])), e.tan(e.uniform(*shears[2:4]))
    cosine, sine = e.cos(angle), e.sin(angle)
    xx, yx = cosine + sine * slope_y, sine - cosine * slope_y
    xy, yy = -xx * slope_x - sine, cosine - yx * slope_x
    inverse = yy / scale, -xy / scale, -yx / scale, xx / scale
    style = read_warp_style(transform, given)
    return (shapes.warp(inverse, _read_center(transform), shift, **style),)


READERS: dict[str, Reader] = {
    "CenterCrop": _read_center_crop,
    "Pad": _read_pad,
    "RandomAffine": _read_affine,
    "RandomCrop": _read_random_crop,
    "RandomHorizontalFlip": _read_flip,
    "RandomResize": _read_random_resize,
    "RandomResizedCrop": _read_random_resized_crop,
    "RandomRotation": _read_rotation,
    "RandomShortestSize": _read_shortest_size,
    "RandomVerticalFlip": _read_flip,
    "RandomZoomOut": _read_zoom_out,
    "Resize": _read_resize,
    "ScaleJitter": _read_scale_jitter,
}
