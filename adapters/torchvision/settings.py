"""Reads the settings that many torchvision transforms share, as v1 and v2 each store them."""

import sys
from typing import Any

from PIL import Image

from ffcv_bridge.adapters.settings import Setting, Settings
from ffcv_bridge.adapters.torchvision.targets import find_classes
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import InputSpec

V1 = "torchvision.transforms"
V2 = "torchvision.transforms.v2"

_PILLOW_MODES = {mode: mode.name.lower() for mode in Image.Resampling}


def is_v2(transform: object) -> bool:
    return V2 in sys.modules and isinstance(transform, sys.modules[V2].Transform)


def choose_arithmetic(given: InputSpec, in_v2: bool) -> d.Arithmetic:
    if given.kind == "pil":
        return "pillow"
    return "torch" if in_v2 else "torch_v1"


def read_arithmetic(settings: Settings, given: InputSpec) -> d.Arithmetic:
    return choose_arithmetic(given, is_v2(settings.transform))


def read_interpolation(value: Any, *known: str) -> Any:
    """Return the name of a filter, given by name or by torchvision's or Pillow's constant."""
    mode = _PILLOW_MODES.get(value, value)
    return Setting("interpolation", getattr(mode, "value", mode)).require(*known)


def find_fill(settings: Settings, given: InputSpec) -> object:
    """Return the fill for this input. v2 looks it up in `_fill`, a dict keyed by input type."""
    if not is_v2(settings.transform):
        return settings.fill.value
    cls = Image.Image if given.kind == "pil" else given.tensor_class
    table = settings._fill.value
    return table.get(find_classes().Mask if given.is_mask else cls, table.get("others"))


def choose_border(mode: Any, fill: object, given: InputSpec) -> d.Border:
    Setting("padding_mode", mode).require("constant", "edge", "reflect", "symmetric")
    setting = Setting("fill", 0 if fill is None or mode != "constant" else fill)
    if len(colour := setting.colour(given)) not in (1, given.channels):
        raise setting.decline()
    return d.Border(mode, colour)


def read_border(settings: Settings, given: InputSpec) -> d.Border:
    mode = settings.get("padding_mode", "constant").value
    return choose_border(mode, find_fill(settings, given), given)


def choose_sampling(interpolation: object, fill: object, given: InputSpec) -> d.Sampling:
    border = choose_border("constant", fill, given)
    if given.kind == "pil":
        filter = read_interpolation(interpolation, "nearest", "bilinear", "bicubic")
        return d.Sampling(filter, "hard", border, "pillow")
    interpolation = "nearest" if given.is_mask else interpolation
    filter = read_interpolation(interpolation, "nearest", "bilinear")
    return d.Sampling(filter, "soft" if fill is None else "masked", border, "torch")


def read_sampling(settings: Settings, given: InputSpec) -> d.Sampling:
    return choose_sampling(settings.interpolation.value, find_fill(settings, given), given)
