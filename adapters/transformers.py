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

from ffcv_bridge.adapters.base import NO_KERNEL, UNEXPECTED_RELEASE, Adapter
from ffcv_bridge.adapters.settings import decline, read_integer, read_number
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
            reading = _read_geometry(processor)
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


def _read_geometry(processor: Any) -> d.Reading:
    for name in ("do_pad", "input_data_format", "device"):
        if value := getattr(processor, name):
            raise decline(name, value)
    reading = _read_resize(processor) if processor.do_resize else ()
    if not processor.do_center_crop:
        return reading
    match _read_size("crop_size", processor.crop_size):
        case {"height": height, "width": width}:
            return (*reading, _crop_center(processor, height, width))
    raise decline("crop_size", processor.crop_size)


def _read_size(name: str, size: Any) -> dict[str, int]:
    is_named = type(size) is dict or type(size).__name__ == "SizeDict"
    sides = dict(size) if is_named else {}
    if sides.keys() not in ({"height", "width"}, {"shortest_edge"}):
        raise decline(name, sides or size)
    return {side: read_integer(name, value, minimum=1) for side, value in sides.items()}


def _read_resize(processor: Any) -> d.Reading:
    is_convnext = _descends_from(processor, _CONVNEXT)
    match _read_size("size", processor.size):
        case {"height": height, "width": width} if not is_convnext:
            return (_resize(processor, height, width),)
        case {"shortest_edge": side} if not is_convnext:
            return (_resize_shorter_side(processor, side),)
        case {"shortest_edge": side} if side >= _CONVNEXT_UNCROPPED:
            return (_resize(processor, side, side),)
        case {"shortest_edge": side}:
            resized = int(side / read_number("crop_pct", processor.crop_pct, minimum=0.01))
            return _resize_shorter_side(processor, resized), _crop_center(processor, side, side)
    raise decline("size", processor.size)


def _resize_shorter_side(processor: object, short: int) -> d.Description:
    long = e.trunc(short * e.maximum(HEIGHT, WIDTH) / e.minimum(HEIGHT, WIDTH))
    is_wide = WIDTH > HEIGHT
    return _resize(processor, e.where(is_wide, short, long), e.where(is_wide, long, short))


def _resize(processor: Any, height: Value, width: Value) -> d.Description:
    resample = Image.Resampling.BILINEAR if processor.resample is None else processor.resample
    filter = Image.Resampling(resample).name.lower() if isinstance(resample, int) else resample
    if filter not in _FILTERS[processor.backend]:
        raise decline("resample", filter)
    resized = InputSpec("pil" if processor.backend == "pil" else "tensor")
    return resize(height, width, filter, resized, v2=True)


def _crop_center(processor: Any, height: int, width: int) -> d.Crop:
    """A small image is padded. The backends put an odd pixel of padding on opposite sides."""
    whole = e.floor if processor.backend == "pil" else e.trunc
    box = d.Box(height, width, whole((HEIGHT - height) / 2), whole((WIDTH - width) / 2))
    return d.Crop(box, d.Border())
