"""Readers of albumentations' pixel-level transforms: colour, blur, dropout and conversions."""

from typing import Any

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.albumentations.noise import read_hole_fill
from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.settings import (
    decline,
    draw_within,
    read_integers,
    read_positive_range,
    read_range,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression
from ffcv_bridge.compiler.ir.spec import InputSpec


def _read_color_jitter(transform: Any, given: InputSpec) -> d.Reading:
    # A hue shift of zero is skipped, because the round trip through HSV is lossy.
    shifts_hue = any(read_range("hue", transform.hue))
    options = [
        [d.Scale(draw_within(transform, "brightness"))],
        [d.Enhance("contrast", draw_within(transform, "contrast"), "opencv")],
        [d.Enhance("saturation", draw_within(transform, "saturation"), "opencv")],
        [d.ShiftHsv(e.floor(180 * draw_within(transform, "hue")))] if shifts_hue else [],
    ]
    return (d.Choice.evenly(options, count=4, replace=False),)


def _read_brightness_contrast(transform: Any, given: InputSpec) -> d.Reading:
    gain = 1 + draw_within(transform, "contrast_limit")
    offset = draw_within(transform, "brightness_limit")
    if not transform.brightness_by_max:
        if transform.ensure_safe_range:
            raise decline("brightness_by_max=False with ensure_safe_range", True)
        return (d.Scale(gain, offset, is_relative=True),)
    if transform.ensure_safe_range:
        offset = e.clamp(offset, e.where(gain > 0, 0, offset), 1)
        gain = e.where(gain > 0, e.minimum(gain, 1 - offset), e.maximum(gain, -offset))
    return (d.Scale(gain, offset * 255),)


def _read_hue_saturation_value(transform: object, given: InputSpec) -> d.Reading:
    names = "hue_shift_limit", "sat_shift_limit", "val_shift_limit"
    if not any(any(read_range(name, getattr(transform, name))) for name in names):
        return ()
    hue, saturation, value = (draw_within(transform, name) for name in names)
    return (d.ShiftHsv(e.floor(hue), e.trunc(saturation), e.trunc(value)),)


def _read_to_gray(transform: object, given: InputSpec) -> d.Reading:
    for name, usual in (("method", "weighted_average"), ("num_output_channels", 3)):
        if getattr(transform, name) != usual:
            raise decline(name, getattr(transform, name))
    return (d.Grey(None, "opencv"),)


def _read_blur(transform: Any, given: InputSpec) -> d.Reading:
    sigma = e.uniform(*read_positive_range("sigma_limit", transform.sigma_limit))
    size = e.integer(*read_integers("blur_limit", transform.blur_limit, (2,), minimum=0))
    size = e.where(size, size // 2, e.trunc(sigma * 3.5)) * 2 + 1
    return (d.GaussianBlur(sigma, size, size),)


def _read_coarse_dropout(transform: Any, given: InputSpec) -> d.Reading:
    heights = read_range("hole_height_range", transform.hole_height_range, minimum=0)
    widths = read_range("hole_width_range", transform.hole_width_range, minimum=0)
    if heights[1] < 1 < widths[1]:
        raise decline("hole_width_range", widths)

    def draw_side(limits: tuple[float, float], side: Expression) -> Expression:
        if heights[1] < 1:
            return e.trunc(side * e.uniform(*limits))
        return e.integer(e.minimum(int(limits[0]), side), e.minimum(int(limits[1]), side))

    box = shapes.place_anywhere(draw_side(heights, HEIGHT), draw_side(widths, WIDTH))
    count = e.integer(*read_integers("num_holes_range", transform.num_holes_range, (2,), minimum=0))
    return (d.Paint(box, *read_hole_fill(transform, given), count),)


def _read_normalize(transform: Any, given: InputSpec) -> d.Reading:
    if getattr(transform, "normalization", "standard") != "standard":
        raise decline("normalization", transform.normalization)
    if max(transform.mean_np.ndim, transform.denominator.ndim) > 1:
        raise decline("mean", transform.mean)
    return (d.LookUpTable(),)


# These readers are valid for any dtype.
ANY_DTYPE_READERS: dict[str, Reader] = {
    "CoarseDropout": _read_coarse_dropout,
    "Normalize": _read_normalize,
    "NoOp": lambda transform, given: (),
    "ToFloat": lambda transform, given: (d.LookUpTable(),),
    "ToTensorV2": lambda transform, given: (d.UNCHANGED,),
}
READERS: dict[str, Reader] = ANY_DTYPE_READERS | {
    "ColorJitter": _read_color_jitter,
    "GaussianBlur": _read_blur,
    "HueSaturationValue": _read_hue_saturation_value,
    "RandomBrightnessContrast": _read_brightness_contrast,
    "ToGray": _read_to_gray,
}
