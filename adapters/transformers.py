"""Adapter for Hugging Face's image processors, in both backends of transformers 5.

A processor returns a `BatchFeature`, which no kernel can make. So it is always traced, even as a
step of its own, and it is its `pixel_values` that get described.
"""

import sys
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.adapters import shapes
from ffcv_bridge.adapters.base import NO_KERNEL, UNEXPECTED_RELEASE, Adapter
from ffcv_bridge.adapters.settings import Setting, Settings
from ffcv_bridge.adapters.torchvision.geometry import resize
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir import expressions as e
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.expressions import HEIGHT, WIDTH, Value
from ffcv_bridge.compiler.ir.samples import name_dtype, to_hwc_tensor
from ffcv_bridge.compiler.ir.spec import InputSpec

BACKENDS = "transformers.image_processing_backends"
# These models replace methods of their backend. BEiT's differ only for segmentation maps.
_BEIT = "transformers.models.beit."
_CONVNEXT = "transformers.models.convnext."
# A class may replace these, as they run before the call that we intercept, or not at all.
_HARMLESS = {"__call__", "__init__", "__repr__", "from_dict", "preprocess", "to_dict"}
_HARMLESS |= {"valid_kwargs"}
_FILTERS = {
    "pil": ("nearest", "bilinear", "bicubic", "lanczos"),
    "torchvision": ("bilinear", "bicubic"),
}
_SIZES = {"height", "width"}, {"shortest_edge"}
_CONVNEXT_UNCROPPED = 384  # From this size on, ConvNeXt stretches the whole image.


class TransformersAdapter(Adapter):
    package = "transformers.image_processing_utils"  # Its models and tokenizers are not transforms.

    def read(self, transform: object, given: InputSpec) -> d.Reading:
        PixelValues(transform).read(given)  # A reason for not compiling its pixels says more.
        raise Declined("it returns a BatchFeature, which is made in Python")


class PixelValues:
    """A processor as a transform from one image to a CHW tensor."""

    def __init__(self, processor: Any) -> None:
        self.__wrapped__ = processor

    def __call__(self, image: object, **settings: object) -> torch.Tensor:
        processor = self.__wrapped__
        # A subclass's own `preprocess` is left out. In traced code it has run already.
        library = sys.modules[TransformersAdapter.package].BaseImageProcessor.preprocess
        arguments = (image, None) if _descends_from(processor, _BEIT) else (image,)
        return library(processor, *arguments, return_tensors="pt", **settings)["pixel_values"][0]

    def read(self, given: InputSpec) -> tuple[d.Reading, InputSpec]:
        """Return the reading and the spec of its result, or raise `Declined`."""
        processor = self.__wrapped__
        _check_class(processor)
        if given.is_float or (given.channels != 3 and given.kind != "pil"):
            raise Declined(f"its input is a {given} with {given.channels} channels")
        try:
            reading = _read_geometry(Settings(processor))
            if processor.do_convert_rgb and given.channels == 1:
                reading = (*reading, d.Grey(3, "pillow"))
            channels = d.count_channels(reading, given.channels)
            table = self._tabulate(channels)
        except (*UNEXPECTED_RELEASE, RuntimeError) as error:
            raise Declined(f"its settings are not as expected ({error})") from None
        result = InputSpec("tensor", name_dtype(table.dtype), channels)
        return (*reading, d.LookUpTable(partial(_look_up, table))), result

    def _tabulate(self, channels: int) -> torch.Tensor:
        """Return what rescaling and normalising make of each uint8 value, for each channel."""
        ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None])
        ramp = ramp.convert("RGB") if channels == 3 else ramp
        table = to_hwc_tensor(self(ramp, do_resize=False, do_center_crop=False))[0]
        if table.shape != (256, channels):
            raise Declined("its mean or std is not one number for each channel")
        return table


def _look_up(table: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
    return table[image.long(), torch.arange(table.shape[1], device=table.device)]


def read_call(
    processor: object, args: tuple[object, ...], kw: dict[str, Any]
) -> tuple[Any, Any] | None:
    """Return the images and the `return_tensors` of a call of `preprocess` that has no more."""
    images = args[0] if args else kw.get("images")
    tensor_type = kw.get("return_tensors", getattr(processor, "return_tensors", None))
    is_plain = len(kw) == (not args) + ("return_tensors" in kw) and images is not None
    if len(args) > 1:  # BEiT passes on its segmentation maps.
        is_plain &= len(args) == 2 and args[1] is None and _descends_from(processor, _BEIT)
    if not is_plain or tensor_type not in ("pt", "np", None):
        return None
    return images if type(images) in (list, tuple) else (images,), tensor_type


def is_ambiguous(image: object) -> bool:
    """Whether the library takes this HWC array for CHW, which it does if it has few rows."""
    return type(image) is np.ndarray and len(image) in (1, 3, 4)


def is_result(value: object) -> bool:
    """Whether it is a `BatchFeature`: a mapping whose `data` holds arrays, tensors or lists."""
    cls = type(value)
    return cls.__name__ == "BatchFeature" and cls.__module__.startswith("transformers.")


def make_result(pixel_values: object) -> Any:
    return sys.modules[BACKENDS].BatchFeature({"pixel_values": pixel_values})


def _descends_from(processor: object, model: str) -> bool:
    return any(base.__module__.startswith(model) for base in type(processor).__mro__)


def _check_class(processor: object) -> None:
    """Raise `Declined` unless its backend does all the work, as for most models' processors."""
    classes = type(processor).__mro__
    backend = next((cls for cls in classes if cls.__module__ == BACKENDS), None)
    if backend is None:
        raise Declined(NO_KERNEL)
    own = [cls for cls in classes if not issubclass(backend, cls)]
    own = [cls for cls in own if not cls.__module__.startswith((_BEIT, _CONVNEXT))]
    names = {name for cls in own for name in vars(cls)} - _HARMLESS | vars(processor).keys()
    if replaced := [name for name in names if callable(getattr(backend, name, None))]:
        raise Declined(f"there is no kernel for its own `{min(replaced)}`")


def _read_geometry(settings: Settings) -> d.Reading:
    for setting in (settings.do_pad, settings.input_data_format, settings.device):
        if setting:
            raise setting.decline()
    reading = _read_resize(settings) if settings.do_resize else ()
    if not settings.do_center_crop:
        return reading
    match _read_size(settings.crop_size):
        case {"height": height, "width": width}:
            return (*reading, _crop_center(settings, height, width))
    raise settings.crop_size.decline()


def _read_size(size: Setting) -> dict[str, int]:
    if type(size.value).__name__ == "SizeDict":
        size = Setting(size.name, dict(size.value))
    if type(size.value) is not dict or size.value.keys() not in _SIZES:
        raise size.decline()
    return {side: size[side].integer(low=1) for side in size.value}


def _read_resize(settings: Settings) -> d.Reading:
    is_convnext = _descends_from(settings.transform, _CONVNEXT)
    match _read_size(settings.size):
        case {"height": height, "width": width} if not is_convnext:
            return (_resize(settings, height, width),)
        case {"shortest_edge": side} if not is_convnext:
            return (_resize_shorter_side(settings, side),)
        case {"shortest_edge": side} if side >= _CONVNEXT_UNCROPPED:
            return (_resize(settings, side, side),)
        case {"shortest_edge": side}:
            resized = int(side / settings.crop_pct.number(low=0.01))
            return _resize_shorter_side(settings, resized), _crop_center(settings, side, side)
    raise settings.size.decline()


def _resize_shorter_side(settings: Settings, short: int) -> d.Description:
    return _resize(settings, *shapes.orient(short, shapes.find_longer_side(short)))


def _resize(settings: Settings, height: Value, width: Value) -> d.Description:
    resample = settings.resample.value
    resample = Image.Resampling.BILINEAR if resample is None else resample
    filter = Image.Resampling(resample).name.lower() if isinstance(resample, int) else resample
    backend = settings.backend.value
    Setting("resample", filter).require(*_FILTERS[backend])
    resized = InputSpec("pil" if backend == "pil" else "tensor")
    return resize(height, width, filter, resized, v2=True)


def _crop_center(settings: Settings, height: int, width: int) -> d.Crop:
    """A small image is padded. The backends put an odd pixel of padding on opposite sides."""
    whole = e.floor if settings.backend.value == "pil" else e.trunc
    box = d.Box(height, width, whole((HEIGHT - height) / 2), whole((WIDTH - width) / 2))
    return d.Crop(box, d.Border())
