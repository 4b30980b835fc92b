"""Readers of albumentations' tone curves, channel operations and JPEG compression."""

from typing import Any

import numpy as np

from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.channels import compress_as_jpeg, shuffle_channels
from ffcv_bridge.adapters.settings import (
    decline,
    draw_within,
    read_fill,
    read_integers,
    read_number,
    read_numbers,
    read_positive_range,
    read_range,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec


def _require(transform: object, **usual: Any) -> None:
    """Decline unless each of these settings has its usual value."""
    for name, value in usual.items():
        own = getattr(transform, name)
        if type(own) is not type(value) or own != value:
            raise decline(name, own)


def _draw_integer(name: str, limits: object, lowest: int, highest: int) -> Expression:
    low, high = read_integers(name, limits, (2,), lowest)
    if not low <= high <= highest:
        raise decline(name, limits)
    return e.integer(low, high)


def _read_clahe(transform: Any, given: InputSpec) -> d.Reading:
    columns, rows = read_integers("tile_grid_size", transform.tile_grid_size, (2,), minimum=1)
    limit = draw_within(transform, "clip_limit", minimum=0)
    return (d.EqualizeTiles(limit, rows, columns),)


def _read_gamma(transform: Any, given: InputSpec) -> d.Reading:
    percent = e.uniform(*read_positive_range("gamma_limit", transform.gamma_limit))
    return (d.Curve("power", ((percent / 100,),)),)


def _read_tone_curve(transform: Any, given: InputSpec) -> d.Reading:
    scale = read_number("scale", transform.scale, minimum=0)

    def draw(mean: float) -> Expression:
        return e.clamp(mean + scale * e.stepped_normal(d.NORMAL_STEPS), 0, 1)

    curves = range(given.channels if transform.per_channel else 1)
    controls = [(draw(0.25), draw(0.75)) for _ in curves]
    return (d.Curve("bezier", tuple(controls)),)


def _read_posterize(transform: Any, given: InputSpec) -> d.Reading:
    if not isinstance(transform.num_bits, list):
        return (d.Posterize(_draw_integer("num_bits", transform.num_bits, 1, 8)),)
    controls = [(_draw_integer("num_bits", limits, 1, 8),) for limits in transform.num_bits]
    return (d.Curve("bits", tuple(controls)),)


def _read_solarize(transform: object, given: InputSpec) -> d.Reading:
    share = draw_within(transform, "threshold_range")
    return (d.Solarize(e.ceil(share * 255)),)  # Rounded up, as kernels compare in float32.


def _read_equalize(transform: Any, given: InputSpec) -> d.Reading:
    _require(transform, mask=None, by_channels=True)
    if transform.mode not in ("cv", "pil") or transform.mask_params:
        name = "mask_params" if transform.mask_params else "mode"
        raise decline(name, getattr(transform, name))
    return (d.HistogramCurve("equalize" if transform.mode == "cv" else "equalize_in_steps"),)


def _read_auto_contrast(transform: Any, given: InputSpec) -> d.Reading:
    _require(transform, ignore=None)
    if transform.method not in ("cdf", "pil"):
        raise decline("method", transform.method)
    cutoff = read_number("cutoff", transform.cutoff, minimum=0)
    if cutoff > 100:
        raise decline("cutoff", cutoff)
    return (
        d.HistogramCurve("stretch" if transform.method == "pil" else "stretch_by_rank", cutoff),
    )


def _read_rgb_shift(transform: Any, given: InputSpec) -> d.Reading:
    _require(transform, noise_type="uniform", spatial_mode="constant")
    if len(ranges := transform.noise_params["ranges"]) != 3:
        raise decline("ranges", ranges)
    shifts = [e.trunc(e.uniform(*read_range("ranges", limits)) * 255) for limits in ranges]
    if given.channels == 1:
        return (d.Scale(1, shifts[0]),)
    return (d.MixChannels(((1, 0, 0, shifts[0]), (0, 1, 0, shifts[1]), (0, 0, 1, shifts[2]))),)


def _read_sepia(transform: Any, given: InputSpec) -> d.Reading:
    if given.channels == 1:
        return ()
    name = "sepia_transformation_matrix"
    matrix = transform.sepia_transformation_matrix
    if np.shape(matrix) != (3, 3):
        raise decline(name, matrix)
    # OpenCV rounds the weights to 10 fractional bits, and the result half up.
    rows = [read_numbers(name, list(row), (3,)) for row in np.rint(matrix * 1024) / 1024]
    return (d.MixChannels(tuple((*row, 0.5) for row in rows)),)


def _read_channel_dropout(transform: Any, given: InputSpec) -> d.Reading:
    count = _draw_integer("channel_drop_range", transform.channel_drop_range, 1, 2)
    fill = read_fill(read_number("fill", transform.fill), given)[0]
    first = e.integer(0, 2)
    among_rest = e.integer(0, 1)
    # `random.sample` moves the last channel into the place of the one that it has drawn.
    second = e.where(count - 1, e.where(among_rest - first, among_rest, 2), first)

    def keep_or_fill(channel: int) -> Value:
        return e.where((first - channel) * (second - channel), channel, 3)

    return (d.PickChannels(keep_or_fill(0), keep_or_fill(1), keep_or_fill(2), fill),)


def _read_compression(transform: Any, given: InputSpec) -> d.Reading:
    _require(transform, compression_type="jpeg")
    quality = _draw_integer("quality_range", transform.quality_range, 1, 100)
    return compress_as_jpeg(quality, given, is_bgr=True)  # It hands RGB to OpenCV unconverted.


READERS: dict[str, Reader] = {
    "AutoContrast": _read_auto_contrast,
    "CLAHE": _read_clahe,
    "ChannelDropout": _read_channel_dropout,
    "ChannelShuffle": lambda transform, given: shuffle_channels(given),
    "Equalize": _read_equalize,
    "ImageCompression": _read_compression,
    "InvertImg": lambda transform, given: (d.Solarize(),),
    "Posterize": _read_posterize,
    "RGBShift": _read_rgb_shift,
    "RandomGamma": _read_gamma,
    "RandomToneCurve": _read_tone_curve,
    "Solarize": _read_solarize,
    "ToSepia": _read_sepia,
}
