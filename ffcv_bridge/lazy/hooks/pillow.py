"""Hooks on Pillow's methods and functions."""

import math
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from ffcv_bridge.adapters import pillow
from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.adapters.templates import COPY, BoundCall
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import is_lazy_image
from ffcv_bridge.lazy.hooks.files import LAZY_FILES
from ffcv_bridge.lazy.hooks.patching import Library, hook
from ffcv_bridge.lazy.image import (
    copy_info,
    find_node,
    fits_kernels,
    make_blank,
    make_lazy,
)
from ffcv_bridge.lazy.nodes import Node
from ffcv_bridge.lazy.recording import CHEAP, note_declined, note_forcing, read_call, record
from ffcv_bridge.lazy.scope import limit_memory, scope
from ffcv_bridge.utils.caching import cached_property

_MAX_SNAPSHOT_RATIO = 8
_MIN_BLANK_PIXELS = 256  # Pillow makes smaller ones for its own purposes.


def find_pending(image: Any) -> Node | None:
    """Return the node of an image whose pixels do not exist yet. This loads an opened file."""
    if type(image) is not Image.Image:
        if not (scope.is_active and type(image) in LAZY_FILES):
            return None
        image.load()
    if not is_lazy_image(image) or "transparency" in image.info or scope.keeps_files:
        return None
    return image._lazy_node


def takes_snapshot(image: Any) -> bool:
    """Whether hooks may act on this real image. It is then loaded, which can change its size."""
    if not (scope.is_active and isinstance(image, Image.Image) and fits_kernels(image)):
        return False
    limit_memory()
    image.load()
    return fits_kernels(image)


def call_on_image(name: str, reader: pillow.Reader, library: Library, *args: Any, **kw: Any) -> Any:
    """Return `library(*args, **kw)`, as a lazy image if `reader` understands the call."""
    if not args:
        return library(**kw)
    image = args[0]
    if (node := find_pending(image)) is None and not takes_snapshot(image):
        if scope.keeps_files and _copies_file(reader, *args, **kw):
            return make_lazy(image._lazy_node, copy_info(image))
        if scope.log and isinstance(image, Image.Image):
            note_declined(name, f"PIL {image.mode}", "kernels take RGB and grey images")
        return library(*args, **kw)
    try:
        call = read_call(reader, *args, **kw)
        if node is None and (call.template.is_cheap or _reads_little(call, image)):
            raise d.Declined(CHEAP)
        node, _ = record(
            name,
            call,
            node or find_node(image),
            lambda probe: library(probe.evaluate(), *args[1:], **kw),
        )
    except (d.Declined, *UNEXPECTED_RELEASE) as reason:  # The library has its own errors.
        if scope.log and node is None:
            note_declined(name, f"PIL {image.mode}", reason)
    else:
        return make_lazy(node, copy_info(image) if call.template.keeps_info else None)
    return library(*args, **kw)


def _reads_little(call: BoundCall, image: Image.Image) -> bool:
    """Whether a snapshot of the image would be far larger than what the library reads of it."""
    size = call.size if call.template.reads_part else None
    return size is not None and math.prod(size) * _MAX_SNAPSHOT_RATIO < math.prod(image.size)


def _copies_file(reader: pillow.Reader, image: Any, *args: Any, **kw: Any) -> bool:
    try:
        is_copy = read_call(reader, image, *args, **kw) is COPY
    except (d.Declined, *UNEXPECTED_RELEASE):
        return False
    if is_copy and type(image) in LAZY_FILES:
        image.load()
    return is_copy and is_lazy_image(image)


def hook_all(owner: Any, prefix: str, readers: dict[str, pillow.Reader]) -> None:
    for name, reader in readers.items():
        hook(owner, name, partial(call_on_image, f"{prefix}{name}", reader))


def _point(library: Library, image: Any, *args: Any, **kw: Any) -> object:
    """A function must be called only once for each value, as it may have side effects."""
    is_function = args and callable(args[0]) and not isinstance(args[0], Image.ImagePointHandler)
    if is_function and find_pending(image):
        args = [args[0](value) for value in range(256)] * len(image.mode), *args[1:]
    return call_on_image("Image.point", pillow.read_point, library, image, *args, **kw)


def _from_array(library: Library, *args: Any, **kw: Any) -> object:
    """Pillow copies an RGB array too. A grey image shares its array's memory, so it stays real."""
    array = args[0] if len(args) == 1 and not kw and scope.is_active else None
    if type(array) is np.ndarray and array.dtype == np.uint8 and array.shape[2:] == (3,):
        limit_memory()
        return make_lazy(Node.of_pixels(array.copy())) if array.size else library(array)
    return library(*args, **kw)


def _describe_array(library: Library, image: Any) -> object:
    """The image stays lazy, and its pixels are made only once, not once more by `tobytes`."""
    if (node := find_pending(image)) is None:
        return library(image)
    note_forcing("conversion to an array", node)
    pixels = node.copy_pixels()  # torch writes even to a read-only array.
    shape = (*node.size, 3) if image.mode == "RGB" else node.size
    return {"version": 3, "shape": shape, "typestr": "|u1", "data": pixels.data.toreadonly()}


def _new(library: Library, mode: Any, size: Any, color: Any = 0) -> object:
    if not (scope.is_active and mode in ("RGB", "L") and color is not None):
        return library(mode, size, color)
    sides = pillow.read_size(size)
    if sides is None or sides[0] * sides[1] < _MIN_BLANK_PIXELS:
        return library(mode, size, color)
    return make_blank(mode, sides[::-1], library(mode, (1, 1), color).getpixel((0, 0)))


def _paste(library: Library, canvas: Any, im: Any, box: Any = None, mask: Any = None) -> None:
    """Pasting on a blank canvas amounts to padding the image."""
    is_blank = is_lazy_image(canvas) and canvas._lazy_node is None
    if is_blank and mask is None and (node := find_pending(im)) and im.mode == canvas.mode:
        colour = canvas._lazy_blank[2]

        def paste_for_real(probe: Node) -> Image.Image:
            library(real := Image.new(canvas.mode, canvas.size, colour), probe.evaluate(), box)
            return real

        if call := pillow.read_paste(im, canvas.size, colour, box):
            try:
                canvas._lazy_node, _ = record("Image.paste", call, node, paste_for_real)
            except d.Declined:
                library(canvas, im, box)
            return
    library(canvas, im, box, mask)


def _start_enhancer(library: Library, enhancer: Any, image: Any) -> None:
    """Pillow's enhancers compute a degenerate image when they are built. This puts that off."""
    node = find_pending(image)
    if node is None or type(enhancer).__module__ != ImageEnhance.__name__:
        library(enhancer, image)
        return
    enhancer.image = image
    enhancer._lazy_start = library, image, make_lazy(node, copy_info(image))


def _make_degenerate(enhancer: Any) -> Image.Image:
    if "_lazy_start" not in vars(enhancer):
        raise AttributeError("degenerate")
    start, image, as_it_was = vars(enhancer).pop("_lazy_start")
    start(other := object.__new__(type(enhancer)), as_it_was)
    return image if other.degenerate is as_it_was else other.degenerate


def _enhance(library: Library, enhancer: Any, factor: Any) -> object:
    *_, as_it_was = vars(enhancer).get("_lazy_start", [None])
    node = as_it_was and "degenerate" not in vars(enhancer) and find_pending(enhancer.image)
    if not node or node is not find_pending(as_it_was):
        return library(enhancer, factor)
    cls = type(enhancer)

    def enhance(image: Image.Image, factor: Any) -> Image.Image:
        return library(enhancer if image is enhancer.image else cls(image), factor)

    reader = partial(pillow.read_enhance, cls.__name__)
    return call_on_image(f"ImageEnhance.{cls.__name__}", reader, enhance, enhancer.image, factor)


def _install(_: ModuleType) -> None:
    hook_all(Image.Image, "Image.", pillow.METHODS)
    hook_all(ImageOps, "ImageOps.", pillow.FUNCTIONS)
    hook(Image.Image, "point", _point)
    hook(Image.Image, "paste", _paste)
    hook(Image.Image, "__array_interface__", _describe_array)
    hook(Image, "fromarray", _from_array)
    hook(Image, "new", _new)
    base: Any = ImageEnhance._Enhance
    base.degenerate = cached_property(_make_degenerate)
    base.degenerate.__set_name__(base, "degenerate")
    hook(base, "enhance", _enhance)
    for name in pillow.ENHANCERS:
        hook(getattr(ImageEnhance, name), "__init__", _start_enhancer)


INSTALLERS = {"PIL.Image": _install}
