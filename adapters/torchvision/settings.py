"""Reads the settings that many torchvision transforms share, as v1 and v2 each store them."""

import sys
from typing import Any

from PIL import Image

from ffcv_bridge.adapters.settings import decline, read_fill
from ffcv_bridge.adapters.torchvision.targets import find_classes
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import InputSpec

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"

_PILLOW_MODES = {mode: mode.name.lower() for mode in Image.Resampling}


def is_v2(transform: object) -> bool:
    return V2 in sys.modules and isinstance(transform, sys.modules[V2].Transform)


def choose_arithmetic(given: InputSpec, in_v2: bool) -> d.Arithmetic:
    if given.kind == "pil":
        return "pillow"
    return "torch" if in_v2 else "torch_v1"


def find_arithmetic(transform: object, given: InputSpec) -> d.Arithmetic:
    return choose_arithmetic(given, is_v2(transform))


def read_interpolation(value: Any, *known: str) -> Any:
    mode: Any = _PILLOW_MODES.get(value, value)
    mode = getattr(mode, "value", mode)
    if mode not in known:
        raise decline("interpolation", mode)
    return mode


def find_fill(transform: Any, given: InputSpec) -> Any:
    """Return the fill for this input. v2 looks it up in `_fill`, a dict keyed by input type."""
    if not is_v2(transform):
        return transform.fill
    cls = Image.Image if given.kind == "pil" else given.tensor_class
    table = transform._fill
    return table.get(find_classes().Mask if given.is_mask else cls, table.get("others"))


def choose_border(mode: object, fill: object, given: InputSpec) -> d.Border:
    if mode not in ("constant", "edge", "reflect", "symmetric"):
        raise decline("padding_mode", mode)
    values = read_fill(0 if fill is None or mode != "constant" else fill, given)
    if len(values) not in (1, given.channels):
        raise decline("fill", fill)
    return d.Border(mode, values)


def read_border(transform: object, given: InputSpec) -> d.Border:
    mode = getattr(transform, "padding_mode", "constant")
    return choose_border(mode, find_fill(transform, given), given)


def choose_sampling(interpolation: object, fill: object, given: InputSpec) -> d.Sampling:
    border = choose_border("constant", fill, given)
    if given.kind == "pil":
        filter = read_interpolation(interpolation, "nearest", "bilinear", "bicubic")
        return d.Sampling(filter, "hard", border, "pillow")
    interpolation = "nearest" if given.is_mask else interpolation
    filter = read_interpolation(interpolation, "nearest", "bilinear")
    return d.Sampling(filter, "soft" if fill is None else "masked", border, "torch")


def read_warp_style(transform: Any, given: InputSpec) -> dict[str, Any]:
    """The keyword arguments of a `Warp` that do not depend on its matrix."""
    return dict(vars(choose_sampling(transform.interpolation, find_fill(transform, given), given)))
