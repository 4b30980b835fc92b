"""Lazy images: instances of Pillow's own class that hold a node instead of pixels.

One has a size, a mode and `info`, but lacks the attributes that hold pixels. Any code that reads
those makes the pixels. Nodes are immutable, so a later change in place reaches no derived image.
"""

import weakref
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from ffcv_bridge.compiler.ir.samples import PLAIN_MODES, find_address, is_lazy_image, materialize
from ffcv_bridge.compiler.kernels.geometry.render import pack_rgbx
from ffcv_bridge.compiler.kernels.vm.jit import call_function
from ffcv_bridge.lazy.nodes import Node
from ffcv_bridge.lazy.recording import note_forcing
from ffcv_bridge.lazy.scope import run_unhooked, scope
from ffcv_bridge.utils.caching import cached_property

_PIXEL_ATTRIBUTES = {"im", "_im", "readonly", "_readonly", "pyaccess"}


class _MakesPixels:
    """Python asks this class attribute only for an image that lacks the attribute itself."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, image: Any, cls: type) -> Any:
        state = vars(image) if image is not None else {}
        if "_lazy_node" not in state:
            raise AttributeError(f"{cls.__name__!r} object has no attribute {self._name!r}")
        if (node := state["_lazy_node"]) is None:
            real = run_unhooked(lambda: Image.new(*state["_lazy_blank"]))
        else:
            note_forcing(f"Image.{self._name}", node)
            real = run_unhooked(node.evaluate)
        own = {name: value for name, value in state.items() if not name.startswith("_lazy_")}
        image.__dict__ = vars(real) | own
        return getattr(image, self._name)


@cache
def _watch_pixels() -> None:
    for name in vars(Image.Image()).keys() & _PIXEL_ATTRIBUTES:
        setattr(Image.Image, name, _MakesPixels(name))


def make_lazy(node: Node, info: dict[Any, Any] | None = None) -> Image.Image:
    return _make(node, PLAIN_MODES[node.spec.channels], node.size[::-1], info or {})


def make_blank(mode: str, size: tuple[int, int], colour: Any) -> Image.Image:
    """Its node is None, until another image is pasted on it."""
    image = _make(None, mode, size, {})
    vars(image)["_lazy_blank"] = mode, size, colour
    return image


def _make(node: Node | None, mode: str, size: Any, info: dict[Any, Any]) -> Image.Image:
    _watch_pixels()
    image = object.__new__(Image.Image)
    image.__dict__ = {
        "_mode": mode,
        "_size": size,
        "info": info,
        "palette": None,
        "_exif": None,
        "_lazy_node": node,
    }
    if fetch := scope.fetch:
        fetch.values.append(weakref.ref(image))
    return image


def defer_pixels(image: Image.Image, node: Node) -> None:
    """Make an opened file lazy, in place of loading it."""
    _watch_pixels()
    for name in _PIXEL_ATTRIBUTES:
        vars(image).pop(name, None)
    vars(image)["_lazy_node"] = node


class PixelAccess:
    """What `load()` returns for a lazy file. Most callers drop it, so it makes no pixels yet."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    @cached_property
    def _real(self) -> Any:
        return materialize(self._image).load()

    def __getitem__(self, position: Any) -> Any:
        return self._real[position]

    def __setitem__(self, position: Any, value: Any) -> None:
        self._real[position] = value


def fits_kernels(image: Image.Image) -> bool:
    """Whether it is Pillow's own non-empty RGB or grey image. Transparency has special rules."""
    is_plain = image.mode in ("RGB", "L") and "transparency" not in image.info
    return is_plain and type(image).__module__.startswith("PIL.") and all(image.size)


def find_node(image: Any) -> Node:
    """Return the node of a lazy image, or a snapshot of a real one."""
    return (is_lazy_image(image) and image._lazy_node) or Node.of_pixels(_read_pixels(image))


def _read_pixels(image: Any) -> np.ndarray:
    """Like `np.asarray`, which for an RGB image takes several times as long."""
    if image.mode != "RGB":
        return np.asarray(image)
    image.load()
    width, height = image.size
    memory = np.empty(4 * width * height, np.uint8)
    view = Image.frombuffer("RGBX", image.size, memory, "raw", "RGBX", 0, 1)
    view.im.paste(image.im, (0, 0, width, height))  # `view.paste` would first copy the view.
    call_function(pack_rgbx, find_address(memory), height, width)
    return memory[: 3 * width * height].reshape(height, width, 3)


def copy_info(image: Image.Image) -> dict[Any, Any]:
    """Return the `info` that Pillow gives to the result of an operation."""
    items = image.info.items()
    return {key: value.copy() if type(value) is list else value for key, value in items}
