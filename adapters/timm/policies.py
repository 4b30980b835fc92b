"""Readers of `AugmentOp`, the op class from which all of timm's policies are built, and AugMix."""

import math
import sys
from collections.abc import Callable
from typing import Literal

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.base import name_exact_class
from ffcv_bridge.adapters.colours import ENHANCERS, adjust
from ffcv_bridge.adapters.settings import Reader, Setting, Settings
from ffcv_bridge.adapters.timm.transforms import for_each_interpolation
from ffcv_bridge.adapters.torchvision.policies import read_depths
from ffcv_bridge.adapters.torchvision.settings import read_interpolation
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression
from ffcv_bridge.compiler.ir.spec import InputSpec

MODULE = "timm.data.auto_augment"

# Ops on pixel values. Each function takes timm's level, which is the magnitude divided by 10.
_PIXEL_OPS: dict[str, Callable[[Expression], d.Description]] = {
    "AutoContrast": lambda _: d.AutoContrast(),
    "Desaturate": lambda level: adjust("saturation", e.maximum(0.5 - 0.5 * level, 0), "pillow"),
    "Equalize": lambda _: d.Equalize(),
    "GaussianBlur": lambda level: d.BoxBlur(e.minimum(0.1 + 1.9 * level, 2)),
    "GaussianBlurRand": lambda level: d.BoxBlur(e.uniform(0.1, 2 * e.minimum(level, 1))),
    "Invert": lambda _: d.Solarize(),
    "Posterize": lambda level: d.Posterize(e.trunc(level * 4)),
    "PosterizeIncreasing": lambda level: d.Posterize(4 - e.trunc(level * 4)),
    "PosterizeOriginal": lambda level: d.Posterize(4 + e.trunc(level * 4)),
    "Solarize": lambda level: d.Solarize(e.trunc(level * 256)),
    "SolarizeAdd": lambda level: d.Scale(1, e.minimum(e.trunc(level * 110), 128), below=128),
    "SolarizeIncreasing": lambda level: d.Solarize(256 - e.trunc(level * 256)),
}


def _draw_level(settings: Settings) -> Expression:
    mean = settings.magnitude.number()
    magnitude: e.Value = mean
    if settings.magnitude_std.value == math.inf:
        magnitude = e.uniform(0, mean)
    elif (spread := settings.magnitude_std.number()) > 0:
        magnitude = e.normal(mean, spread)
    largest = settings.magnitude_max.number() if settings.magnitude_max else 10
    return e.clamp(magnitude, 0, largest) / 10


def _scale_level(name: str, level: Expression, hparams: dict[str, object]) -> Expression:
    """Return a geometric op's amount. A positive level translates left or up."""
    if name.endswith("Rel"):
        share = Setting("translate_pct", hparams.get("translate_pct", 0.45)).number()
        return -level * share * (WIDTH if name == "TranslateXRel" else HEIGHT)
    if name.startswith("Translate"):
        return -level * Setting("translate_const", hparams.get("translate_const")).number()
    return level * (30 if name == "Rotate" else 0.3)


def _describe(settings: Settings, given: InputSpec) -> d.Description:
    name = settings.name.value
    level = _draw_level(settings)
    keywords = settings.kwargs.value
    if name in _PIXEL_OPS:
        return _PIXEL_OPS[name](level)
    if quality := ENHANCERS.get(name.removesuffix("Increasing")):
        increasing = e.maximum(1 + e.signed(level * 0.9), 0.1)
        return adjust(quality, level * 1.8 + 0.1 if name in ENHANCERS else increasing, "pillow")
    fill = keywords.get("fillcolor")
    # Pillow interprets a single number as packed RGB.
    if set(keywords) != {"fillcolor", "resample"} or (fill and not isinstance(fill, tuple)):
        raise settings.kwargs.decline()
    border = d.Border(fill=Setting("fill", fill or 0).colour(given))
    amount = _scale_level(name, e.signed(level), settings.hparams.value)

    def warp(mode: object) -> d.Warp:
        filter = read_interpolation(mode, "nearest", "bilinear", "bicubic")
        sampling = d.Sampling(filter, "hard", border, "pillow")
        return shapes.warp_as_op(name.removesuffix("Rel"), amount, sampling)

    return for_each_interpolation(keywords["resample"], warp)


def _read_op(settings: Settings, given: InputSpec) -> d.Reading:
    library = sys.modules[MODULE]
    name = settings.name.value
    functions = library.NAME_TO_OP.get(name), library.LEVEL_TO_ARG.get(name)
    is_own = all(
        getattr(function, "func", function).__module__ == MODULE
        for function in functions
        if function
    )
    # Copies of a `partial` do not compare equal, but their reprs do.
    if not is_own or repr(functions) != repr((settings.aug_fn.value, settings.level_fn.value)):
        raise d.Declined("its functions were replaced, so its behaviour is unknown")
    if given.kind != "pil":
        raise d.Declined("it expects PIL images")
    return d.sometimes(settings.prob.number(), _describe(settings, given))


def _read_aug_mix(settings: Settings, given: InputSpec) -> d.Reading:
    if {name_exact_class(op, MODULE) for op in settings.ops.value} != {"AugmentOp"}:
        raise d.Declined("its ops are not all timm's AugmentOp")
    ops = tuple(_read_op(Settings(op), given) for op in settings.ops.value)
    width = settings.width.integer(low=1)
    depths = read_depths(settings.depth)
    alpha = settings.alpha.number(low=1e-3)
    rounding: Literal["each_chain", "twice"] = "each_chain" if settings.blended else "twice"
    return (d.BlendChains(ops, width, depths, alpha, rounding),)


READERS: dict[str, Reader] = {"AugMixAugment": _read_aug_mix, "AugmentOp": _read_op}
