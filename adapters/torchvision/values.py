"""Readers of torchvision's pixel-level transforms: colour, blur, noise, erasing and conversions."""

from collections.abc import Callable

import torch

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.colours import Quality, adjust, compress_as_jpeg, shuffle_channels
from ffcv_bridge.adapters.settings import LIMIT, POSITIVE, Reader, Settings
from ffcv_bridge.adapters.torchvision.geometry import read_window
from ffcv_bridge.adapters.torchvision.settings import is_v2, read_arithmetic
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import Value
from ffcv_bridge.compiler.ir.spec import InputSpec

_MAX_UINT8_NOISE = 16  # In multiples of white. Far larger noise overflows the library's int16.


def solarize(threshold: Value, given: InputSpec) -> d.Solarize:
    """Pillow's threshold is rounded up, as it compares in float64 and kernels in float32."""
    return d.Solarize(e.ceil(threshold) if given.kind == "pil" else threshold)


def _draw_adjustment(quality: Quality, settings: Settings, given: InputSpec) -> d.Description:
    limits = settings.get(quality)
    amount = limits.draw(-0.5, 0.5) if quality == "hue" else limits.draw(low=0)
    return adjust(quality, amount, read_arithmetic(settings, given))


def _read_color_jitter(settings: Settings, given: InputSpec) -> d.Reading:
    def read(quality: Quality) -> d.Reading:
        is_unused = getattr(settings.transform, quality) is None
        return () if is_unused else (_draw_adjustment(quality, settings, given),)

    options = read("brightness"), read("contrast"), read("saturation"), read("hue")
    return (d.Choice.evenly(options, count=4, replace=False),)


def _read_photometric_distort(settings: Settings, given: InputSpec) -> d.Reading:
    probability = settings.p.number()

    def read(quality: Quality) -> d.Reading:
        return d.sometimes(probability, _draw_adjustment(quality, settings, given))

    contrast = read("contrast")
    colour = read("saturation") + read("hue")
    return (
        *read("brightness"),
        d.Choice.evenly([contrast + colour, colour + contrast]),
        *d.sometimes(probability, *shuffle_channels(given)),
    )


def _read_grayscale(settings: Settings, given: InputSpec) -> d.Reading:
    return (d.Grey(settings.num_output_channels.require(1, 3), read_arithmetic(settings, given)),)


def _gated(describe: Callable[[Settings, InputSpec], d.Description]) -> Reader:
    """Make a reader for a transform that applies one description with probability `p`."""
    return lambda settings, given: d.sometimes(settings.p.number(), describe(settings, given))


def _describe_sharpness(settings: Settings, given: InputSpec) -> d.Description:
    factor = settings.sharpness_factor.number(low=0)
    return adjust("sharpness", factor, read_arithmetic(settings, given))


def _describe_erasing(settings: Settings, given: InputSpec) -> d.Description:
    box = shapes.draw_erased_box(*read_window(settings))
    value = settings.value.value
    is_noise = value is None if is_v2(settings.transform) else isinstance(value, str)
    return d.Paint(box, "normal" if is_noise else settings.value.colour(given), is_noise, tries=10)


def _read_blur(settings: Settings, given: InputSpec) -> d.Reading:
    width, height = settings.kernel_size.integers(2, low=1)
    if not width * height % 2:
        raise settings.kernel_size.decline()
    return (d.GaussianBlur(settings.sigma.draw(POSITIVE), height, width),)


def _read_normalize(settings: Settings, given: InputSpec) -> d.Reading:
    statistics = []
    for statistic in (settings.mean.value, settings.std.value):
        entries = statistic if isinstance(statistic, list | tuple) else [statistic]
        depth = max(torch.as_tensor(entry).ndim for entry in entries) + (entries is statistic)
        if any(torch.is_tensor(entry) and entry.is_cpu and entry.is_shared() for entry in entries):
            raise d.Declined("its mean or std is in shared memory, and may change within an epoch")
        if depth > 1:
            raise d.Declined("its mean or std is not one number for each channel")
        statistics.append(tuple(torch.as_tensor(statistic).float().reshape(-1).tolist()))
    return (d.LookUpTable(mean=statistics[0], deviation=statistics[1]),)


def _read_conversion(settings: Settings, given: InputSpec) -> d.Reading:
    settings.get("mode").require(None)
    is_noop = given.kind == "tensor" and given.is_float and settings.class_name != "ToPILImage"
    dtype = getattr(torch, given.dtype, None)
    is_noop = is_noop and settings.get("dtype", dtype).value == dtype
    return (d.UNCHANGED if is_noop else d.LookUpTable(),)


def _read_gaussian_noise(settings: Settings, given: InputSpec) -> d.Reading:
    if given.kind != "tensor":
        raise d.Declined("it expects tensors")
    limit = LIMIT if given.is_float else _MAX_UINT8_NOISE
    mean = settings.mean.number(-limit, limit)
    sigma = settings.sigma.number(0, limit)
    white = 1 if given.is_float else 255
    return (d.Noise("normal", mean * white, sigma * white, clips=bool(settings.clip)),)


READERS: dict[str, Reader] = {
    "ColorJitter": _read_color_jitter,
    "ConvertImageDtype": _read_conversion,
    "GaussianBlur": _read_blur,
    "GaussianNoise": _read_gaussian_noise,
    "Grayscale": _read_grayscale,
    "Identity": lambda settings, given: (),
    "JPEG": lambda settings, given: compress_as_jpeg(settings.quality.draw_integer(1, 100), given),
    "Normalize": _read_normalize,
    "PILToTensor": _read_conversion,
    "RandomAdjustSharpness": _gated(_describe_sharpness),
    "RandomAutocontrast": _gated(lambda settings, given: d.AutoContrast()),
    "RandomChannelPermutation": lambda settings, given: shuffle_channels(given),
    "RandomEqualize": _gated(lambda settings, given: d.Equalize()),
    "RandomErasing": _gated(_describe_erasing),
    "RandomGrayscale": _gated(
        lambda settings, given: d.Grey(None, read_arithmetic(settings, given))
    ),
    "RandomInvert": _gated(lambda settings, given: d.Solarize()),
    "RandomPhotometricDistort": _read_photometric_distort,
    "RandomPosterize": _gated(lambda settings, given: d.Posterize(settings.bits.integer(low=0))),
    "RandomSolarize": _gated(lambda settings, given: solarize(settings.threshold.number(), given)),
    "ToDtype": _read_conversion,
    "ToImage": _read_conversion,
    "ToPILImage": _read_conversion,
    "ToPureTensor": _read_conversion,
    "ToTensor": _read_conversion,
}
