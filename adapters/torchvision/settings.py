"""Reads the settings that many torchvision transforms share, as v1 and v2 each store them."""

import sys
from typing import Any

from PIL import Image

from ffcv_bridge.adapters.settings import decline, read_fill
from ffcv_bridge.adapters.torchvision.targets import find_classes
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.spec import InputSpec

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"

_PILLOW_MODES = {mode: mode.name.lower() for mode in Image.Resampling}


def is_v2(transform: Any) -> bool:
    return V2 in sys.modules and isinstance(transform, sys.modules[V2].Transform)


def find_arithmetic(transform: Any, given: InputSpec) -> d.Arithmetic:
    if given.kind == "pil":
        return "pillow"
    return "torch" if is_v2(transform) else "torch_v1"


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


def read_border(transform: Any, given: InputSpec) -> d.Border:
    mode: Any = getattr(transform, "padding_mode", "constant")
    fill = find_fill(transform, given)
    if mode not in ("constant", "edge", "reflect", "symmetric"):
        raise decline("padding_mode", mode)
    return d.Border(mode, read_fill(0 if fill is None or mode != "constant" else fill, given))


def read_warp_style(transform: Any, given: InputSpec) -> dict[str, Any]:
    """The keyword arguments of a `Warp` that do not depend on its matrix."""
    known = ("nearest", "bilinear", "bicubic") if given.kind == "pil" else ("nearest", "bilinear")
    on_tensors = "soft" if find_fill(transform, given) is None else "masked"
    rim = "hard" if given.kind == "pil" else on_tensors
    filter = "nearest" if given.is_mask else read_interpolation(transform.interpolation, *known)
    border, rounding = read_border(transform, given), "pillow" if given.kind == "pil" else "torch"
    return {"filter": filter, "rim": rim, "border": border, "rounding": rounding}
