"""torchvision's transforms, v1 and v2."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.adapters import descriptions as d
from ffcv_bridge.adapters.base import Adapter, Declined, name_exact_class
from ffcv_bridge.adapters.samples import Kind

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"

# On other kinds these raise only for some draws, or do nothing.
_KINDS: dict[str, tuple[Kind, ...]] = {
    "ConvertImageDtype": ("tensor",),
    "Normalize": ("tensor",),
    "RandomErasing": ("tensor",),
    "ToDtype": ("tensor",),
    "ToPILImage": ("numpy", "tensor"),
    "ToTensor": ("pil", "numpy"),
}
_PILLOW_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}

Reading = tuple[d.Description, ...]


class TorchvisionAdapter(Adapter):
    package = _V1

    def list_kinds(self, transform: Any) -> tuple[Kind, ...] | None:
        name = type(transform).__name__
        if not self.is_own_class(transform, name):
            return ("pil", "tensor")
        members = getattr(transform, "transforms", ())
        if len(members) and all(_KINDS.get(type(each).__name__) == ("tensor",) for each in members):
            return ("tensor",)
        return None if name == "Lambda" else _KINDS.get(name, ("pil", "tensor"))

    def ignores(self, transform: Any, kind: Kind | None) -> bool:
        name = type(transform).__name__
        if not _is_v2(transform) or name == "Lambda":
            return False
        if name in ("ToTensor", "PILToTensor"):
            return kind == "tensor" or (name, kind) == ("PILToTensor", "numpy")
        if kind == "numpy":
            return name not in ("ToImage", "ToPILImage")
        return kind == "pil" and name in ("ToDtype", "ConvertImageDtype")

    def split(self, transform: Any) -> Sequence[Any] | None:
        return transform.transforms if _name_class(transform) == "Compose" else None

    def draws_from_torch_alone(self, transform: Any) -> bool:
        if _name_class(transform) is None or hasattr(transform, "transforms"):
            return False
        return not any(hasattr(transform, name) for name in ("lambd", "labels_getter"))

    def read(self, transform: Any, kind: Kind) -> Reading:
        reader = _READERS.get(_name_class(transform) or "")
        if reader is not None:
            return reader(transform, kind)
        if any(cls.__name__ in _READERS for cls in type(transform).__mro__):
            raise Declined("it is subclassed, hooked or altered, so it may do anything")
        return super().read(transform, kind)

    def read_statistics(self, transform: Any) -> tuple[Any, Any] | None:
        is_normalize = self.is_own_class(transform, "Normalize")
        return (transform.mean, transform.std) if is_normalize else None


def _is_v2(transform: Any) -> bool:
    return _V2 in sys.modules and isinstance(transform, sys.modules[_V2].Transform)


def _name_class(transform: Any) -> str | None:
    return name_exact_class(transform, _V2 if _is_v2(transform) else _V1)


def _read_integers(name: str, value: Any, lengths: tuple[int, ...], least: int) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) in lengths and all(
        isinstance(each, numbers.Integral) and least <= int(each) < 1 << 16 for each in values
    ):
        return [int(each) for each in values]
    raise Declined(f"{name}={value!r} is not understood")


def _read_range(name: str, value: Any) -> tuple[float, float]:
    if len(value) == 2 and 0 <= value[0] <= value[1] < 1e6 and (value[0] or name == "scale"):
        return float(value[0]), float(value[1])
    raise Declined(f"{name}={value!r} is not understood")


def _read_resampling(transform: Any, kind: Kind) -> d.Resampling:
    mode: Any = _PILLOW_MODES.get(transform.interpolation, transform.interpolation)
    mode = getattr(mode, "value", mode)
    if mode not in ("bilinear", "bicubic"):
        raise Declined(f"there is no kernel for interpolation={mode!r}")
    if kind == "pil":
        return d.Resampling(mode, "pillow")
    if not _is_v2(transform):
        raise Declined("v1 resizes tensors in floating point; v2 and PIL images are compiled")
    if not transform.antialias:
        raise Declined(f"there is no kernel for antialias={transform.antialias!r}")
    return d.Resampling(mode, "torch")


def _read_resize(transform: Any, kind: Kind) -> Reading:
    resampling, max_long = _read_resampling(transform, kind), getattr(transform, "max_size", None)
    if max_long is not None:
        (max_long,) = _read_integers("max_size", max_long, (1,), least=1)
    if transform.size is None:
        return (d.ResizeShortSide(None, max_long, resampling),)
    size = _read_integers("size", transform.size, (1, 2), least=1)
    if len(size) == 1:
        return (d.ResizeShortSide(size[0], max_long, resampling),)
    return (d.Resize(size[0], size[1], resampling),)


def _read_random_resized_crop(transform: Any, kind: Kind) -> Reading:
    scale, ratio = _read_range("scale", transform.scale), _read_range("ratio", transform.ratio)
    # v2 draws from the logarithms that it took when it was made.
    if _is_v2(transform) and not np.allclose(transform._log_ratio.exp().tolist(), ratio):
        raise Declined("its ratio was changed after it was made, which v2 ignores in part")
    return d.RandomWindow(scale, ratio), *_read_resize(transform, kind)


def _read_center_crop(transform: Any, kind: Kind) -> Reading:
    size = _read_integers("size", transform.size, (1, 2), least=1)
    return (d.CenterCrop(size[0], size[-1]),)


def _read_random_crop(transform: Any, kind: Kind) -> Reading:
    height, width = _read_integers("size", transform.size, (2,), least=1)
    if not transform.padding and not transform.pad_if_needed:
        return (d.RandomCrop(height, width),)
    if transform.padding_mode != "constant":
        raise Declined(f"there is no kernel for padding_mode={transform.padding_mode!r}")
    padding = _read_integers("padding", transform.padding or 0, (1, 2, 4), least=0)
    left, top, right, bottom = (padding * 4)[:4]
    fill = transform.fill
    if _is_v2(transform):
        top, right = right, top  # It keeps all four, as left, right, top, bottom.
        fill = transform._fill["others"] if list(transform._fill) == ["others"] else fill
    levels = _read_integers("fill", 0 if fill is None else _drop_fractions(fill), (1, 3), least=0)
    if max(levels) > 255:
        raise Declined(f"fill={fill!r} is not understood")
    padded = top, bottom, left, right
    return (d.RandomCrop(height, width, *padded, bool(transform.pad_if_needed), tuple(levels)),)


def _drop_fractions(fill: Any) -> Any:
    """v2 keeps whole levels as floats."""
    if isinstance(fill, list | tuple):
        return [_drop_fractions(level) for level in fill]
    return int(fill) if isinstance(fill, float) and fill.is_integer() else fill


def _read_flip(transform: Any, kind: Kind) -> Reading:
    return (d.Flip(type(transform).__name__ == "RandomVerticalFlip", float(transform.p)),)


def _read_normalize(transform: Any, kind: Kind) -> Reading:
    for statistic in (transform.mean, transform.std):
        entries = statistic if isinstance(statistic, list | tuple) else [statistic]
        depth = max(torch.as_tensor(entry).ndim for entry in entries) + (entries is statistic)
        if depth > 1:
            raise Declined("its mean or std is not one number for each channel")
    return (d.Pointwise(),)


def _read_conversion(transform: Any, kind: Kind) -> Reading:
    if getattr(transform, "mode", None) is not None:
        raise Declined(f"there is no kernel for mode={transform.mode!r}")
    return (d.Pointwise(),)


_READERS: dict[str, Callable[[Any, Kind], Reading]] = {
    "CenterCrop": _read_center_crop,
    "ConvertImageDtype": _read_conversion,
    "Normalize": _read_normalize,
    "PILToTensor": _read_conversion,
    "RandomCrop": _read_random_crop,
    "RandomHorizontalFlip": _read_flip,
    "RandomResizedCrop": _read_random_resized_crop,
    "RandomVerticalFlip": _read_flip,
    "Resize": _read_resize,
    "ToDtype": _read_conversion,
    "ToImage": _read_conversion,
    "ToPILImage": _read_conversion,
    "ToPureTensor": _read_conversion,
    "ToTensor": _read_conversion,
}
