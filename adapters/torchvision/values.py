"""Readers of torchvision's pixel-level transforms: colour, blur, noise, erasing and conversions."""

from collections.abc import Callable
from typing import Any

import torch

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.base import Reader
from ffcv_bridge.adapters.channels import compress_as_jpeg, shuffle_channels
from ffcv_bridge.adapters.settings import (
    decline,
    read_fill,
    read_integer,
    read_integers,
    read_number,
    read_positive_range,
    read_range,
)
from ffcv_bridge.adapters.torchvision.geometry import read_ratio
from ffcv_bridge.adapters.torchvision.settings import find_arithmetic, is_v2
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.expressions import Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_UINT8_NOISE = 16  # In multiples of white. Far larger noise overflows the library's int16.


def adjust(quality: Any, amount: Value, arithmetic: d.Arithmetic) -> d.Description:
    """Describe `adjust_brightness`, `_contrast`, `_saturation`, `_sharpness` or `_hue`."""
    if quality == "brightness":
        return d.Scale(amount)
    return (
        d.TurnHue(amount, arithmetic)
        if quality == "hue"
        else d.Enhance(quality, amount, arithmetic)
    )


def solarize(threshold: Value, given: InputSpec) -> d.Solarize:
    """Pillow's threshold is rounded up, as it compares in float64 and kernels in float32."""
    return d.Solarize(e.ceil(threshold) if given.kind == "pil" else threshold)


def _read_color_jitter(transform: object, given: InputSpec) -> d.Reading:
    def read(quality: str) -> d.Reading:
        if (limits := getattr(transform, quality)) is None:
            return ()
        amount = e.uniform(*read_range(quality, limits, minimum=-0.5 if quality == "hue" else 0))
        return (adjust(quality, amount, find_arithmetic(transform, given)),)

    options = map(read, ("brightness", "contrast", "saturation", "hue"))
    return (d.Choice.evenly(options, count=4, replace=False),)


def _read_photometric_distort(transform: Any, given: InputSpec) -> d.Reading:
    probability = read_number("p", transform.p)

    def read(quality: str) -> d.Reading:
        is_hue = quality == "hue"
        low, high = read_range(quality, getattr(transform, quality), minimum=-0.5 if is_hue else 0)
        if is_hue and high > 0.5:
            raise decline("hue", transform.hue)
        adjustment = adjust(quality, e.uniform(low, high), find_arithmetic(transform, given))
        return d.sometimes(probability, adjustment)

    contrast = read("contrast")
    colour = read("saturation") + read("hue")
    return (
        *read("brightness"),
        d.Choice.evenly([contrast + colour, colour + contrast]),
        *d.sometimes(probability, *shuffle_channels(given)),
    )


def _read_grayscale(transform: Any, given: InputSpec) -> d.Reading:
    if transform.num_output_channels not in (1, 3):
        raise decline("num_output_channels", transform.num_output_channels)
    return (d.Grey(int(transform.num_output_channels), find_arithmetic(transform, given)),)


def _gated(describe: Callable[[Any, InputSpec], d.Description]) -> Reader:
    """Make a reader for a transform that applies one description with probability `p`."""
    return lambda transform, given: d.sometimes(
        read_number("p", transform.p), describe(transform, given)
    )


def _describe_sharpness(transform: Any, given: InputSpec) -> d.Description:
    factor = read_number("sharpness_factor", transform.sharpness_factor, minimum=0)
    return adjust("sharpness", factor, find_arithmetic(transform, given))


def _describe_erasing(transform: Any, given: InputSpec) -> d.Description:
    box = shapes.draw_erased_box(read_range("scale", transform.scale, 0), read_ratio(transform))
    is_noise = transform.value is None if is_v2(transform) else isinstance(transform.value, str)
    return d.Paint(
        box, "normal" if is_noise else read_fill(transform.value, given), is_noise, tries=10
    )


def _read_blur(transform: Any, given: InputSpec) -> d.Reading:
    width, height = read_integers("kernel_size", transform.kernel_size, (2,), minimum=1)
    if not width * height % 2:
        raise decline("kernel_size", transform.kernel_size)
    return (
        d.GaussianBlur(e.uniform(*read_positive_range("sigma", transform.sigma)), height, width),
    )


def _read_jpeg(transform: Any, given: InputSpec) -> d.Reading:
    low, high = read_integers("quality", transform.quality, (2,), minimum=1)
    if not low <= high <= 100:
        raise decline("quality", transform.quality)
    return compress_as_jpeg(e.integer(low, high), given)


def _read_normalize(transform: Any, given: InputSpec) -> d.Reading:
    statistics = []
    for statistic in (transform.mean, transform.std):
        entries = statistic if isinstance(statistic, list | tuple) else [statistic]
        depth = max(torch.as_tensor(entry).ndim for entry in entries) + (entries is statistic)
        if any(torch.is_tensor(entry) and entry.is_cpu and entry.is_shared() for entry in entries):
            raise Declined("its mean or std is in shared memory, and may change within an epoch")
        if depth > 1:
            raise Declined("its mean or std is not one number for each channel")
        statistics.append(tuple(torch.as_tensor(statistic).float().reshape(-1).tolist()))
    return (d.LookUpTable(mean=statistics[0], deviation=statistics[1]),)


def _read_conversion(transform: Any, given: InputSpec) -> d.Reading:
    if getattr(transform, "mode", None) is not None:
        raise decline("mode", transform.mode)
    is_noop = given.kind == "tensor" and given.is_float and type(transform).__name__ != "ToPILImage"
    dtype = getattr(torch, given.dtype, None)
    is_noop = is_noop and getattr(transform, "dtype", dtype) == dtype
    return (d.UNCHANGED if is_noop else d.LookUpTable(),)


def _read_gaussian_noise(transform: Any, given: InputSpec) -> d.Reading:
    if given.kind != "tensor":
        raise d.Declined("it expects tensors")
    mean = read_number("mean", transform.mean)
    sigma = read_number("sigma", transform.sigma, 0)
    for name, value in (("mean", mean), ("sigma", sigma)):
        if abs(value) > _MAX_UINT8_NOISE and not given.is_float:
            raise decline(name, value)
    white = 1 if given.is_float else 255
    return (d.Noise("normal", mean * white, sigma * white, clips=bool(transform.clip)),)


READERS: dict[str, Reader] = {
    "ColorJitter": _read_color_jitter,
    "ConvertImageDtype": _read_conversion,
    "GaussianBlur": _read_blur,
    "GaussianNoise": _read_gaussian_noise,
    "Grayscale": _read_grayscale,
    "Identity": lambda transform, given: (),
    "JPEG": _read_jpeg,
    "Normalize": _read_normalize,
    "PILToTensor": _read_conversion,
    "RandomAdjustSharpness": _gated(_describe_sharpness),
    "RandomAutocontrast": _gated(lambda transform, given: d.AutoContrast()),
    "RandomChannelPermutation": lambda transform, given: shuffle_channels(given),
    "RandomEqualize": _gated(lambda transform, given: d.Equalize()),
    "RandomErasing": _gated(_describe_erasing),
    "RandomGrayscale": _gated(
        lambda transform, given: d.Grey(None, find_arithmetic(transform, given))
    ),
    "RandomInvert": _gated(lambda transform, given: d.Solarize()),
    "RandomPhotometricDistort": _read_photometric_distort,
    "RandomPosterize": _gated(
        lambda transform, _: d.Posterize(read_integer("bits", transform.bits, 0))
    ),
    "RandomSolarize": _gated(
        lambda transform, given: solarize(read_number("threshold", transform.threshold), given)
    ),
    "ToDtype": _read_conversion,
    "ToImage": _read_conversion,
    "ToPILImage": _read_conversion,
    "ToPureTensor": _read_conversion,
    "ToTensor": _read_conversion,
}
