"""A Pillow image that records what is done to it, and turns into a plain one when it must."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from ffcv_bridge.adapters import pillow
from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.codegen.builder import Part
from ffcv_bridge.codegen.parity import compare_pixels
from ffcv_bridge.codegen.probe_images import make_varied_probe
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.samples import PLAIN_MODES, find_address, to_tensor
from ffcv_bridge.kernels.geometry.render import pack_rgbx
from ffcv_bridge.kernels.vm.jit import call_function
from ffcv_bridge.tracing.log import current
from ffcv_bridge.tracing.nodes import PIL_SPECS, UINT8_PIXELS, Node
from ffcv_bridge.tracing.programs import Fragment

# Pillow's attributes that hold or describe the pixels. A lazy image lacks them, and so notices use.
_PIXEL_ATTRIBUTES = frozenset({"im", "_im", "readonly", "_readonly", "pyaccess"})
_MAX_DEPTH = 64  # Longer sequences are cut, as each prefix of one has a program in the cache.
_set_class = vars(object)["__class__"].__set__
_matches_library: dict[Any, bool] = {}  # The parity check's results.


class _EqualToImage(type):
    """Makes `type(image) == Image.Image` true, and finds the image in dicts keyed by that class."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Image.Image

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(Image.Image)

    def __repr__(cls) -> str:
        return repr(Image.Image)


class LazyImage(Image.Image, metaclass=_EqualToImage):
    """An RGB or grey image with a size, a mode and `info`, but no pixels yet.

    Any use of its pixels, from any code, computes them and changes its class to Pillow's own.
    Nodes are immutable, so a later change in place cannot reach the images derived from it.
    """

    _lazy_node: Node | None  # None until it is needed, if there is a real image.
    _lazy_real: Image.Image | None
    _lazy_depth: int
    __class__ = property(lambda self: Image.Image)

    def __getattr__(self, name: str) -> Any:
        if name not in _PIXEL_ATTRIBUTES:
            raise AttributeError(f"'Image' object has no attribute {name!r}")
        return getattr(materialize(self, f"Image.{name}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PIXEL_ATTRIBUTES or name in ("_mode", "_size"):
            materialize(self, f"Image.{name}")
        object.__setattr__(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialize(self, "pickling").__reduce_ex__(protocol)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if current.log:
            current.log.note_forcing("conversion to an array")
        pixels = find_node(self).copy_pixels()  # torch writes even to a read-only array.
        shape = (self.height, self.width, 3) if self.mode == "RGB" else (self.height, self.width)
        return {"version": 3, "shape": shape, "typestr": "|u1", "data": pixels.data.toreadonly()}


LazyImage.__name__ = "Image"  # For code that branches on the name.


def make_lazy(node: Node, info: dict[Any, Any] | None = None, depth: int = 0) -> LazyImage:
    if depth > _MAX_DEPTH:
        node, depth = Node.of_pixels(node.keep()), 0
    return _make(node, None, PLAIN_MODES[node.spec.channels], node.size[::-1], info or {}, depth)


def defer(image: Any) -> Any:
    """Return a lazy image that stands for a plain RGB or grey one, or else `image` itself."""
    if type(image) is not Image.Image or not fits_kernels(image):
        return image
    lazy = _make(None, image, image.mode, image.size, image.info, 0)
    vars(lazy).update((k, v) for k, v in vars(image).items() if k not in _PIXEL_ATTRIBUTES)
    return lazy


def _make(node: Any, real: Any, mode: str, size: Any, info: Any, depth: int) -> LazyImage:
    image = object.__new__(LazyImage)
    vars(image).update(
        {"_mode": mode, "_size": size, "info": info, "palette": None, "_exif": None},
        _lazy_node=node,
        _lazy_real=real,
        _lazy_depth=depth,
    )
    return image


def fits_kernels(image: Image.Image) -> bool:
    """Whether it is a non-empty RGB or grey image. Pillow treats transparency specially."""
    return image.mode in ("RGB", "L") and all(image.size) and "transparency" not in image.info


def find_node(image: Any) -> Node:
    """Return the node of a lazy image, or a snapshot of a real one."""
    if type(image) is not LazyImage:
        return Node.of_pixels(_read_pixels(image))
    if image._lazy_node is None:
        image._lazy_node = Node.of_pixels(_read_pixels(image._lazy_real))
    return image._lazy_node


def _read_pixels(image: Any) -> np.ndarray:
    """Like `np.asarray`, which for an RGB image takes several times as long."""
    if image.mode != "RGB" or not type(image).__module__.startswith("PIL."):
        return np.asarray(image)
    image.load()
    (width, height), memory = image.size, np.empty(4 * image.width * image.height, np.uint8)
    view = Image.frombuffer("RGBX", image.size, memory, "raw", "RGBX", 0, 1)
    view.im.paste(image.im, (0, 0, width, height))  # `view.paste` would first copy the view.
    call_function(pack_rgbx, find_address(memory), height, width)
    return memory[: 3 * width * height].reshape(height, width, 3)


def derive(image: Any, node: Node, keeps_info: bool = True) -> LazyImage:
    """Return the lazy result of an operation on `image`, which may also be an array or a tensor."""
    info = image.info if keeps_info and isinstance(image, Image.Image) else {}
    info = info and {key: it.copy() if type(it) is list else it for key, it in info.items()}
    return make_lazy(node, info, image._lazy_depth + 1 if type(image) is LazyImage else 0)


def materialize(image: Any, cause: str | None = None) -> Any:
    """Turn a lazy image into a plain one, in place. Anything else is returned as it is."""
    if type(image) is not LazyImage:
        return image
    real = image._lazy_real
    if real is None:
        if cause and current.log:
            current.log.note_forcing(cause)
        real = find_node(image).evaluate()
    vars(real).update((k, v) for k, v in vars(image).items() if not k.startswith("_lazy_"))
    _set_class(image, Image.Image)
    image.__dict__ = vars(real)  # If a caller gave us `real`, it sees changes in place.
    return image


def record(
    name: str, reader: pillow.Reader, library: Callable[..., Any], image: Any, *args: Any, **kw: Any
) -> Any:
    """Return `library(image, *args, **kw)`, as a lazy image if `reader` understands the call."""
    if type(image) is not LazyImage or "transparency" in image.info:
        return library(image, *args, **kw)
    try:
        call = reader(image, *args, **kw)
    except UNEXPECTED_RELEASE:  # Bad arguments, for which the library has its own error.
        call = None
    if call is None:
        result = library(image, *args, **kw)
        return result if result is image else defer(result)
    template = call.template
    if template.is_cheap and image._lazy_node is None:
        return defer(library(image._lazy_real, *args, **kw))
    node = find_node(image)
    if template.reading:
        fragment = _find_fragment(template, node.spec.channels, len(call.arguments))
        key = name, template.kind, image.mode
        if key not in _matches_library:
            probe = make_varied_probe(*node.size, node.spec.channels)
            expected = library(Node.of_pixels(probe).evaluate(), *args, **kw)
            actual = Node.of_pixels(probe).then(fragment, 0, call.arguments, call.size or node.size)
            pixels = to_tensor(actual.keep()), to_tensor(expected)
            _matches_library[key] = compare_pixels(template.reading, *pixels) is None
        if not _matches_library[key]:
            return library(materialize(image, name), *args, **kw)
        node = node.then(fragment, 0, call.arguments, call.size or node.size)
    if current.log:
        current.log.compiled.add(name)
    return derive(image, node, template.keeps_info)


@functools.lru_cache(maxsize=256)
def _find_fragment(template: pillow.Template, channels: int, argument_bytes: int) -> Fragment:
    result = PIL_SPECS[d.count_channels(template.reading, channels)]
    return Fragment([Part(template.reading)], UINT8_PIXELS[channels], result, argument_bytes)


def _add_method(name: str, reader: pillow.Reader) -> None:
    label, library = f"Image.{name}", getattr(Image.Image, name)

    @functools.wraps(library)
    def method(self: LazyImage, *args: Any, **kw: Any) -> Any:
        if name == "point" and args and _is_function(args[0]) and type(self) is LazyImage:
            args = [args[0](value) for value in range(256)] * len(self.mode), *args[1:]
        return record(label, reader, library, self, *args, **kw)

    setattr(LazyImage, name, method)


def _is_function(table: Any) -> bool:
    return callable(table) and not isinstance(table, Image.ImagePointHandler)


for _name, _reader in pillow.METHODS.items():
    _add_method(_name, _reader)
