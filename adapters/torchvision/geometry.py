"""Readers of torchvision's geometric transforms."""

import sys
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from ffcv_bridge.adapters import homographies, shapes
from ffcv_bridge.adapters.settings import POSITIVE, Reader, Setting, Settings
from ffcv_bridge.adapters.torchvision.settings import (
    V2,
    find_fill,
    is_v2,
    read_border,
    read_interpolation,
    read_sampling,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec


def resize(
    height: Value,
    width: Value,
    mode: object,
    given: InputSpec,
    v2: bool = False,
    antialias: bool = True,
) -> d.Resize | d.Warp:
    if given.kind != "pil":
        return d.Resize(height, width, _resample_tensors(mode, given, v2, antialias))
    filter = read_interpolation(mode, "nearest", "nearest-exact", "bilinear", "bicubic", "lanczos")
    if filter.startswith("nearest"):
        return d.Warp(height, width, (WIDTH / width, 0, 0, 0, HEIGHT / height, 0))
    return d.Resize(height, width, d.Resampling(filter, "pillow"))


def _resample_tensors(mode: object, given: InputSpec, v2: bool, antialias: bool) -> d.Resampling:
    filter = read_interpolation(mode, "nearest", "bilinear", "bicubic")
    if filter == "nearest" or given.is_mask:
        return d.Resampling("torch_nearest", "float" if given.is_float else "opencv")
    if antialias:
        in_uint8 = v2 and not given.is_float and (filter == "bicubic" or _v2_resizes_in_uint8())
        return d.Resampling(filter, "torch" if in_uint8 else "float")
    if filter == "bilinear":
        return d.Resampling("plain_bilinear", "float")
    if v2 and not given.is_float:
        raise Setting("bicubic uint8 tensors with antialias", antialias).decline()
    return d.Resampling("plain_bicubic", "float")


@cache
def _v2_resizes_in_uint8() -> bool:
    """Whether v2's bilinear resize avoids floats, which depends on the release and on the CPU."""
    noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, 16, 16), np.uint8))
    resize = sys.modules[V2].Resize((7, 9), antialias=True)
    return not resize(noise).equal(resize(noise.float()).round().byte())


def read_window(settings: Settings) -> tuple[shapes.Range, shapes.Range]:
    scale, ratio = shapes.read_window(settings)
    # v2 draws from `_log_ratio`, which its constructor computes once.
    drawn = settings._log_ratio.value.exp().tolist() if is_v2(settings.transform) else ratio
    if not np.allclose(drawn, ratio):
        raise d.Declined("its ratio was changed after construction, which v2 partly ignores")
    return scale, ratio


def _resize_to(height: Value, width: Value, settings: Settings, given: InputSpec) -> d.Reading:
    in_v2 = is_v2(settings.transform)
    mode = settings.interpolation.value
    return (resize(height, width, mode, given, in_v2, bool(settings.antialias)),)


def _read_resize(settings: Settings, given: InputSpec) -> d.Reading:
    size = [] if settings.size.value is None else settings.size.integers(1, 2, low=1)
    if len(size) == 2:
        return _resize_to(size[0], size[1], settings, given)
    short = size[0] if size else e.minimum(HEIGHT, WIDTH)
    long = shapes.find_longer_side(short) if size else e.maximum(HEIGHT, WIDTH)
    if settings.get("max_size").value is not None:
        limit = settings.max_size.integer(low=1)
        is_capped = long > limit if size else True
        short = e.where(is_capped, e.trunc(limit * short / long), short)
        long = e.where(is_capped, limit, long)
    return _resize_to(*shapes.orient(short, long), settings, given)


def _read_random_resize(settings: Settings, given: InputSpec) -> d.Reading:
    smallest = settings.min_size.integer(low=1)
    short = e.integer(smallest, settings.max_size.integer(low=smallest + 1) - 1)
    return _resize_to(*shapes.orient(short, shapes.find_longer_side(short)), settings, given)


def _read_shortest_size(settings: Settings, given: InputSpec) -> d.Reading:
    short = e.pick(settings.min_size.integers(low=1))
    scale = short / e.minimum(HEIGHT, WIDTH)
    if settings.max_size.value is not None:
        limit = settings.max_size.integer(low=1)
        scale = e.minimum(scale, limit / e.maximum(HEIGHT, WIDTH))
    return _resize_to(e.trunc(HEIGHT * scale), e.trunc(WIDTH * scale), settings, given)


def _draw_factor(limits: Setting) -> Expression:
    """Draw a factor for the image's sides, whose products v2 computes in float32 and truncates."""
    low, high = limits.range(POSITIVE)
    if low == high:  # The product would often be an integer, and float32 may fall short of it.
        raise limits.decline()
    return e.uniform(low, high)


def _read_scale_jitter(settings: Settings, given: InputSpec) -> d.Reading:
    width, height = settings.target_size.numbers(2, low=1)
    scale = e.minimum(height / HEIGHT, width / WIDTH)
    scale *= _draw_factor(settings.scale_range)
    return _resize_to(e.trunc(HEIGHT * scale), e.trunc(WIDTH * scale), settings, given)


def _read_zoom_out(settings: Settings, given: InputSpec) -> d.Reading:
    factor = _draw_factor(settings.side_range)
    height, width = e.trunc(HEIGHT * factor), e.trunc(WIDTH * factor)
    top, left = (e.trunc(e.uniform(0, margin)) for margin in (height - HEIGHT, width - WIDTH))
    pad = d.Crop(d.Box(height, width, -top, -left), read_border(settings, given))
    return d.sometimes(settings.p.number(), pad)


def _read_random_resized_crop(settings: Settings, given: InputSpec) -> d.Reading:
    return d.RandomWindow(*read_window(settings)), *_read_resize(settings, given)


def _read_center_crop(settings: Settings, given: InputSpec) -> d.Reading:
    size = settings.size.integers(1, 2, low=1)
    return (shapes.crop_or_pad_center(size[0], size[-1], d.Border()),)


def _read_pad(settings: Settings, given: InputSpec) -> d.Reading:
    left, top, right, bottom = settings.padding.sides()
    return (shapes.pad(top, bottom, left, right, read_border(settings, given)),)


def _read_random_crop(settings: Settings, given: InputSpec) -> d.Reading:
    height, width = settings.size.integers(2, low=1)
    if not settings.padding and not settings.pad_if_needed:
        return (d.Crop(shapes.place_anywhere(height, width)),)
    border = read_border(settings, given)
    reading = []
    left, top, right, bottom = settings.padding.sides() if settings.padding else (0, 0, 0, 0)
    if is_v2(settings.transform):
        top, right = right, top  # v2 stores all four, as left, right, top, bottom.
    elif settings.pad_if_needed and border.mode != "constant":  # v1 pads in two steps.
        reading.append(shapes.pad(top, bottom, left, right, border))
        left = top = right = bottom = 0
    excess_y, excess_x = HEIGHT + (top + bottom - height), WIDTH + (left + right - width)

    def draw_offset(excess: Expression) -> Expression:
        """If the image is too small, torchvision pads both sides by the missing amount."""
        return e.integer(e.minimum(excess, 0), e.maximum(excess, 0))

    fits = True if settings.pad_if_needed else e.minimum(excess_y, excess_x) > -1
    box = d.Box(height, width, draw_offset(excess_y) - top, draw_offset(excess_x) - left, fits)
    return *reading, d.Crop(box, border)


def _read_flip(settings: Settings, given: InputSpec) -> d.Reading:
    flip = d.Flip(settings.class_name == "RandomVerticalFlip")
    return d.sometimes(settings.p.number(), flip)


def _read_center(settings: Settings) -> shapes.Pair:
    if settings.center.value is None:
        return shapes.MIDDLE
    x, y = settings.center.numbers(2)
    return x, y


def _read_rotation(settings: Settings, given: InputSpec) -> d.Reading:
    inverse = shapes.invert_rotation(settings.degrees.draw())
    if given.kind == "pil":  # Pillow rounds to 15 decimals, which makes right angles exact.
        cosine, sine = (round(entry * 1e15) / 1e15 for entry in inverse[::2])
        inverse = cosine, -sine, sine, cosine
    sampling = read_sampling(settings, given)
    if not settings.expand:
        return (shapes.warp(sampling, inverse, _read_center(settings)),)
    if settings.center.value is not None:
        raise Setting("expand=True with center", settings.center.value).decline()
    cosine, sine = abs(inverse[0]), abs(inverse[2])
    slack = 1e-9 if given.kind == "pil" else 1e-4
    # Right angles are done by transposing, except in v1 on tensors.
    transposes = given.kind == "pil" or is_v2(settings.transform)
    is_right_angle = cosine * sine < (1e-12 if transposes else 0)

    def expand(side: Expression, other: Expression) -> Expression:
        reach = side * cosine + other * sine
        ends = e.ceil((side + reach) / 2 - slack) - e.floor((side - reach) / 2 + slack)
        return e.where(is_right_angle, round(reach), ends)

    size = expand(WIDTH, HEIGHT), expand(HEIGHT, WIDTH)
    shift = (size[0] - WIDTH) / 2, (size[1] - HEIGHT) / 2
    return (shapes.warp(sampling, inverse, shift=shift, size=size),)


def _read_affine(settings: Settings, given: InputSpec) -> d.Reading:
    angle = settings.degrees.draw()
    scale = settings.scale.draw(POSITIVE) if settings.scale else 1
    x, y = settings.translate.numbers(2, low=0) if settings.translate else (0, 0)
    shift = round(e.uniform(-x, x) * WIDTH), round(e.uniform(-y, y) * HEIGHT)
    shears = [*settings.shear.numbers(2, 4), 0, 0] if settings.shear else [0, 0, 0, 0]
    slope_x, slope_y = e.tan(e.uniform(*shears[:2])), e.tan(e.uniform(*shears[2:4]))
    cosine, sine = e.cos(angle), e.sin(angle)
    xx, yx = cosine + sine * slope_y, sine - cosine * slope_y
    xy, yy = -xx * slope_x - sine, cosine - yx * slope_x
    inverse = yy / scale, -xy / scale, -yx / scale, xx / scale
    return (shapes.warp(read_sampling(settings, given), inverse, _read_center(settings), shift),)


def _read_perspective(settings: Settings, given: InputSpec) -> d.Reading:
    scale = settings.distortion_scale.number(low=0)

    def draw(side: Expression, is_far: int) -> Expression:
        reach = e.trunc(scale * (side // 2))
        return e.integer(side - 1 - reach, side - 1) if is_far else e.integer(0, reach)

    corners = [(draw(WIDTH, x), draw(HEIGHT, y)) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))]
    to_square = homographies.invert(homographies.map_square_to(corners))
    matrix = homographies.scale_output(to_square, WIDTH - 1, HEIGHT - 1)
    warp = homographies.warp(matrix, HEIGHT, WIDTH, read_sampling(settings, given))
    return d.sometimes(settings.p.number(), warp)


def _read_elastic(settings: Settings, given: InputSpec) -> d.Reading:
    alpha_x, alpha_y = settings.alpha.numbers(2)
    sigma, sigma_y = settings.sigma.numbers(2, low=0)
    if sigma != sigma_y:
        raise settings.sigma.decline()
    sampling = read_sampling(settings, given)
    read_interpolation(sampling.filter, "nearest", "bilinear")
    has_fill = find_fill(settings, given) is not None
    distortion = d.ElasticDistortion(
        # A PIL image is warped as a tensor.
        replace(sampling, rim="masked" if has_fill else "soft", rounding="torch"),
        amplitude_x=alpha_x / 2,  # Alpha is in `grid_sample`'s units: the image is 2 wide.
        amplitude_y=alpha_y / 2,
        sigma=sigma,
        radius=int(8 * sigma + 1) // 2,
        edge="reflect",
        noise="uniform",
        planes="separate",
    )
    return (distortion,)


READERS: dict[str, Reader] = {
    "CenterCrop": _read_center_crop,
    "ElasticTransform": _read_elastic,
    "Pad": _read_pad,
    "RandomAffine": _read_affine,
    "RandomCrop": _read_random_crop,
    "RandomHorizontalFlip": _read_flip,
    "RandomPerspective": _read_perspective,
    "RandomResize": _read_random_resize,
    "RandomResizedCrop": _read_random_resized_crop,
    "RandomRotation": _read_rotation,
    "RandomShortestSize": _read_shortest_size,
    "RandomVerticalFlip": _read_flip,
    "RandomZoomOut": _read_zoom_out,
    "Resize": _read_resize,
    "ScaleJitter": _read_scale_jitter,
}
