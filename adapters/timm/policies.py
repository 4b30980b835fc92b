"""Readers of `AugmentOp`, the op class from which all of timm's policies are built, and AugMix."""

import math
import sys
from collections.abc import Callable
from typing import Any

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.base import Reader, name_exact_class
from ffcv_bridge.adapters.settings import decline, read_depths, read_fill, read_integer, read_number
from ffcv_bridge.adapters.timm.transforms import for_each_interpolation
from ffcv_bridge.adapters.torchvision.settings import read_interpolation
from ffcv_bridge.adapters.torchvision.values import adjust
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Expression
from ffcv_bridge.compiler.ir.spec import InputSpec

MODULE = "timm.data.auto_augment"

_QUALITIES = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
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


def _draw_level(op: Any) -> Expression:
    mean = read_number("magnitude", op.magnitude)
    spread = op.magnitude_std
    magnitude: e.Value = mean
    if spread == math.inf:
        magnitude = e.uniform(0, mean)
    elif read_number("magnitude_std", spread) > 0:
        magnitude = e.normal(mean, spread)
    return e.clamp(magnitude, 0, read_number("magnitude_max", op.magnitude_max or 10)) / 10


def _read_affine_arguments(name: str, level: Expression, hparams: Any) -> dict[str, Any]:
    amount = e.signed(level)
    if name == "Rotate":
        return {"inverse": shapes.invert_rotation(amount * 30)}
    if name in ("ShearX", "ShearY"):
        slope = amount * 0.3
        inverse = (1, slope, 0, 1) if name == "ShearX" else (1, 0, slope, 1)
        return {"inverse": inverse, "center": (0, 0)}
    is_horizontal = name.startswith("TranslateX")
    if name in ("TranslateXRel", "TranslateYRel"):
        share = read_number("translate_pct", hparams.get("translate_pct", 0.45))
        pixels = amount * share * (WIDTH if is_horizontal else HEIGHT)
    elif name in ("TranslateX", "TranslateY"):
        pixels = amount * read_number("translate_const", hparams.get("translate_const"))
    else:
        raise decline("op", name)
    return {"center": (0, 0), "shift": (-pixels, 0) if is_horizontal else (0, -pixels)}


def _describe(op: Any, given: InputSpec) -> d.Description:
    name = op.name
    level = _draw_level(op)
    keywords = op.kwargs
    if name in _PIXEL_OPS:
        return _PIXEL_OPS[name](level)
    if quality := _QUALITIES.get(name.removesuffix("Increasing")):
        increasing = e.maximum(1 + e.signed(level * 0.9), 0.1)
        return adjust(quality, level * 1.8 + 0.1 if name in _QUALITIES else increasing, "pillow")
    fill = keywords.get("fillcolor")
    # Pillow interprets a single number as packed RGB.
    if set(keywords) != {"fillcolor", "resample"} or (fill and not isinstance(fill, tuple)):
        raise decline("kwargs", keywords)
    border = d.Border(fill=read_fill(fill or 0, given))
    settings = _read_affine_arguments(name, level, op.hparams)

    def warp(mode: object) -> d.Warp:
        filter = read_interpolation(mode, "nearest", "bilinear", "bicubic")
        return shapes.warp(**settings, filter=filter, border=border)

    return for_each_interpolation(keywords["resample"], warp)


def read_op(op: Any, given: InputSpec) -> d.Reading:
    library = sys.modules[MODULE]
    name = op.name
    functions = library.NAME_TO_OP.get(name), library.LEVEL_TO_ARG.get(name)
    is_own = all(
        getattr(function, "func", function).__module__ == MODULE
        for function in functions
        if function
    )
    # Copies of a `partial` do not compare equal, but their reprs do.
    if not is_own or repr(functions) != repr((op.aug_fn, op.level_fn)):
        raise Declined("its functions were replaced, so its behaviour is unknown")
    if given.kind != "pil":
        raise Declined("it expects PIL images")
    return d.sometimes(read_number("prob", op.prob), _describe(op, given))


def read_aug_mix(transform: Any, given: InputSpec) -> d.Reading:
    if {name_exact_class(op, MODULE) for op in transform.ops} != {"AugmentOp"}:
        raise Declined("its ops are not all timm's AugmentOp")
    ops = tuple(read_op(op, given) for op in transform.ops)
    width = read_integer("width", transform.width, minimum=1)
    depths = read_depths("depth", transform.depth)
    alpha = read_number("alpha", transform.alpha, minimum=1e-3)
    rounding: Any = "each_chain" if transform.blended else "twice"
    return (d.BlendChains(ops, width, depths, alpha, rounding),)


READERS: dict[str, Reader] = {"AugMixAugment": read_aug_mix, "AugmentOp": read_op}
