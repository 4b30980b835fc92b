"""Readers of albumentations' colour changes, tone curves, channel operations and conversions."""

import numpy as np

from ffcv_bridge.adapters.colours import compress_as_jpeg, shuffle_channels
from ffcv_bridge.adapters.settings import POSITIVE, Reader, Setting, Settings
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import Expression, Value
from ffcv_bridge.compiler.ir.spec import InputSpec


def list_jitter_steps(settings: Settings) -> dict[str, d.Reading]:
    # A hue shift of zero is skipped, because the round trip through HSV is lossy.
    shifts_hue = any(settings.hue.range())
    return {
        "brightness": (d.Scale(settings.brightness.draw()),),
        "contrast": (d.Enhance("contrast", settings.contrast.draw(), "opencv"),),
        "saturation": (d.Enhance("saturation", settings.saturation.draw(), "opencv"),),
        "hue": (d.ShiftHsv(e.floor(180 * settings.hue.draw())),) if shifts_hue else (),
    }


def _read_color_jitter(settings: Settings, given: InputSpec) -> d.Reading:
    return (d.Choice.evenly(list_jitter_steps(settings).values(), count=4, replace=False),)


def read_brightness_contrast(settings: Settings, given: InputSpec) -> d.Reading:
    gain = 1 + settings.contrast_limit.draw()
    offset = settings.brightness_limit.draw()
    if not settings.brightness_by_max:
        if is_safe := settings.ensure_safe_range:
            raise Setting(f"brightness_by_max=False with {is_safe.name}", True).decline()
        return (d.Scale(gain, offset, is_relative=True),)
    if settings.ensure_safe_range:
        offset = e.clamp(offset, e.where(gain > 0, 0, offset), 1)
        gain = e.where(gain > 0, e.minimum(gain, 1 - offset), e.maximum(gain, -offset))
    return (d.Scale(gain, offset * 255),)


def _read_hue_saturation_value(settings: Settings, given: InputSpec) -> d.Reading:
    limits = settings.hue_shift_limit, settings.sat_shift_limit, settings.val_shift_limit
    if not any(any(limit.range()) for limit in limits):
        return ()
    hue, saturation, value = (limit.draw() for limit in limits)
    return (d.ShiftHsv(e.floor(hue), e.trunc(saturation), e.trunc(value)),)


def _read_to_gray(settings: Settings, given: InputSpec) -> d.Reading:
    settings.method.require("weighted_average")
    settings.num_output_channels.require(3)
    return (d.Grey(None, "opencv"),)


def _read_clahe(settings: Settings, given: InputSpec) -> d.Reading:
    columns, rows = settings.tile_grid_size.integers(2, low=1)
    return (d.EqualizeTiles(settings.clip_limit.draw(low=0), rows, columns),)


def _read_gamma(settings: Settings, given: InputSpec) -> d.Reading:
    return (d.Curve("power", ((settings.gamma_limit.draw(POSITIVE) / 100,),)),)


def _read_tone_curve(settings: Settings, given: InputSpec) -> d.Reading:
    scale = settings.scale.number(low=0)

    def draw(mean: float) -> Expression:
        return e.clamp(mean + scale * e.stepped_normal(d.NORMAL_STEPS), 0, 1)

    curves = range(given.channels if settings.per_channel else 1)
    return (d.Curve("bezier", tuple((draw(0.25), draw(0.75)) for _ in curves)),)


def _read_posterize(settings: Settings, given: InputSpec) -> d.Reading:
    if not isinstance(settings.num_bits.value, list):
        return (d.Posterize(settings.num_bits.draw_integer(1, 8)),)
    return (d.Curve("bits", tuple((bits.draw_integer(1, 8),) for bits in settings.num_bits)),)


def _read_solarize(settings: Settings, given: InputSpec) -> d.Reading:
    share = settings.threshold_range.draw()
    return (d.Solarize(e.ceil(share * 255)),)  # Rounded up, as kernels compare in float32.


def read_equalize(settings: Settings, given: InputSpec) -> d.Reading:
    settings.mask.require(None)
    settings.by_channels.require(True)
    if settings.mask_params:
        raise settings.mask_params.decline()
    is_opencv = settings.mode.require("cv", "pil") == "cv"
    return (d.HistogramCurve("equalize" if is_opencv else "equalize_in_steps"),)


def _read_auto_contrast(settings: Settings, given: InputSpec) -> d.Reading:
    settings.ignore.require(None)
    is_linear = settings.method.require("cdf", "pil") == "pil"
    cutoff = settings.cutoff.number(0, 100)
    return (d.HistogramCurve("stretch" if is_linear else "stretch_by_rank", cutoff),)


def _read_rgb_shift(settings: Settings, given: InputSpec) -> d.Reading:
    settings.noise_type.require("uniform")
    settings.spatial_mode.require("constant")
    red, green, blue = (e.trunc(limits.draw() * 255) for limits in settings.noise_params["ranges"])
    if given.channels == 1:
        return (d.Scale(1, red),)
    return (d.MixChannels(((1, 0, 0, red), (0, 1, 0, green), (0, 0, 1, blue))),)


def _read_sepia(settings: Settings, given: InputSpec) -> d.Reading:
    if given.channels == 1:
        return ()
    matrix = settings.sepia_transformation_matrix
    if np.shape(matrix.value) != (3, 3):
        raise matrix.decline()
    # OpenCV rounds the weights to 10 fractional bits, and the result half up.
    rows = Setting(matrix.name, (np.rint(matrix.value * 1024) / 1024).tolist())
    return (d.MixChannels(tuple((*row.numbers(), 0.5) for row in rows)),)


def _read_channel_dropout(settings: Settings, given: InputSpec) -> d.Reading:
    count = settings.channel_drop_range.draw_integer(1, 2)
    fill = settings.fill.integer(0, 255)
    first = e.integer(0, 2)
    among_rest = e.integer(0, 1)
    # `random.sample` moves the last channel into the place of the one that it has drawn.
    second = e.where(count - 1, e.where(among_rest - first, among_rest, 2), first)

    def keep_or_fill(channel: int) -> Value:
        return e.where((first - channel) * (second - channel), channel, 3)

    return (d.PickChannels(keep_or_fill(0), keep_or_fill(1), keep_or_fill(2), fill),)


def _read_compression(settings: Settings, given: InputSpec) -> d.Reading:
    settings.compression_type.require("jpeg")
    quality = settings.quality_range.draw_integer(1, 100)
    return compress_as_jpeg(quality, given, is_bgr=True)  # It hands RGB to OpenCV unconverted.


def _read_normalize(settings: Settings, given: InputSpec) -> d.Reading:
    settings.get("normalization", "standard").require("standard")
    if max(settings.mean_np.value.ndim, settings.denominator.value.ndim) > 1:
        raise settings.mean.decline()
    return (d.LookUpTable(),)


ANY_DTYPE_READERS: dict[str, Reader] = {
    "NoOp": lambda settings, given: (),
    "Normalize": _read_normalize,
    "ToFloat": lambda settings, given: (d.LookUpTable(),),
    "ToTensorV2": lambda settings, given: (d.UNCHANGED,),
}
READERS: dict[str, Reader] = ANY_DTYPE_READERS | {
    "AutoContrast": _read_auto_contrast,
    "CLAHE": _read_clahe,
    "ChannelDropout": _read_channel_dropout,
    "ChannelShuffle": lambda settings, given: shuffle_channels(given),
    "ColorJitter": _read_color_jitter,
    "Equalize": read_equalize,
    "HueSaturationValue": _read_hue_saturation_value,
    "ImageCompression": _read_compression,
    "InvertImg": lambda settings, given: (d.Solarize(),),
    "Posterize": _read_posterize,
    "RGBShift": _read_rgb_shift,
    "RandomBrightnessContrast": read_brightness_contrast,
    "RandomGamma": _read_gamma,
    "RandomToneCurve": _read_tone_curve,
    "Solarize": _read_solarize,
    "ToGray": _read_to_gray,
    "ToSepia": _read_sepia,
}
