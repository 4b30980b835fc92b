"""Hooks on the decoding of image files by Pillow and torchvision.

A file is checked whole at the call in which its library would decode it. Any file that our decoders
do not vouch for is the library's, so a bad one fails there as it always did.
"""

import io
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from ffcv_bridge.compiler.codegen.probe_images import make_varied_probe
from ffcv_bridge.compiler.ir.samples import is_lazy_image
from ffcv_bridge.compiler.kernels.jpeg import files as jpeg
from ffcv_bridge.compiler.kernels.png import files as png
from ffcv_bridge.compiler.kernels.png.images import decode_png
from ffcv_bridge.lazy.checks import check_once
from ffcv_bridge.lazy.hooks.patching import Library, hook
from ffcv_bridge.lazy.image import PixelAccess, defer_pixels
from ffcv_bridge.lazy.nodes import Node
from ffcv_bridge.lazy.scope import limit_memory, scope
from ffcv_bridge.lazy.tensor import Pixels, make_tensor

LAZY_FILES = JpegImageFile, PngImageFile
JPEG_SIGNATURE = b"\xff\xd8\xff"
_MAX_METADATA_BYTES = 1 << 24  # A longer file holds more than this image, so it is not read whole.
_JPEG_ARGUMENTS = ("RGB", "")


def note_decoding(function: str, is_ours: bool) -> None:
    if scope.log:
        scope.log.note_decoding(function, is_ours)


def decodes_alike(name: str, decode: Callable[[bytes], Any]) -> bool:
    """Whether a library gives our RGB pixels. One that is built on another libjpeg does not."""

    def check() -> bool:
        Image.fromarray(make_varied_probe(37, 51, 3)).save(file := io.BytesIO(), "JPEG")
        ours = jpeg.decode(file.getvalue())
        return ours is not None and np.array_equal(decode(file.getvalue()), ours)

    return check_once(name, check)


def _load(library: Library, image: Any) -> object:
    if is_lazy_image(image):
        return PixelAccess(image)
    is_wanted = scope.is_active or (scope.keeps_files and type(image) is JpegImageFile)
    if is_wanted and type(image) in LAZY_FILES and len(image.tile) == 1:
        limit_memory()
        content = _read_file(image)
        take = _take_jpeg if type(image) is JpegImageFile else _take_png
        if content and take(image, content):
            note_decoding("Pillow", is_ours=True)
            image.tile = []
            image.map = None
            if image._exclusive_fp and image._close_exclusive_fp_after_loading:
                image.fp.close()
            image.fp = None
            return _load(library, image)
    if image.tile:
        note_decoding("Pillow", is_ours=False)
    return library(image)


def _read_file(image: Any) -> bytes | None:
    try:
        if image.fp.seek(0, io.SEEK_END) > 8 * image.width * image.height + _MAX_METADATA_BYTES:
            return None
        image.fp.seek(0)
        return image.fp.read()
    except Exception:  # Pillow will meet it again.
        return None


def _take_jpeg(image: Any, content: bytes) -> bool:
    """`draft` and a program's own changes to the tile ask for other pixels."""
    is_plain = tuple(image.tile[0]) == ("jpeg", (0, 0, *image.size), 0, _JPEG_ARGUMENTS)
    if not is_plain or image.mode != "RGB" or image.decoderconfig:
        return False
    if not decodes_alike("Pillow", lambda probe: Image.open(io.BytesIO(probe))):
        return False
    if (scanned := jpeg.scan(content)) is None or scanned.size != image.size[::-1]:
        return False
    defer_pixels(image, Node.of_jpeg(*scanned))
    return True


def _take_png(image: Any, content: bytes) -> bool:
    if image.tile[0][1] != (0, 0, *image.size) or (decoded := decode_png(content, image)) is None:
        return False
    if (decoded.mode, decoded.pixels.shape[1::-1]) != (image.mode, image.size):
        return False
    if image.mode == "RGB":
        defer_pixels(image, Node.of_pixels(decoded.pixels))
    else:
        image.im = decoded.to_image().im
        image.readonly = 0
    image._text = image.png.im_text
    image.png.close()
    image.png = None
    return True


def _decode_tensor(formats: tuple[str, ...], library: Library, *args: Any, **kw: Any) -> object:
    if scope.is_active and (content := _read_arguments(formats, *args, **kw)):
        limit_memory()
        format = "JPEG" if content.startswith(JPEG_SIGNATURE) else "PNG"
        if format in formats and (node := _read_rgb(format, content)):
            note_decoding("torchvision", is_ours=True)
            return make_tensor(Pixels((node.as_kind("tensor"),), is_interleaved=True))
    note_decoding("torchvision", is_ours=False)
    return library(*args, **kw)


def _read_arguments(
    formats: tuple[str, ...], input: Any = None, mode: Any = "UNCHANGED", *args: Any, **kw: Any
) -> bytes | None:
    """Return the file, if the call asks for its RGB pixels on the CPU, as they are stored."""
    if args or any(value not in (False, "cpu") for value in kw.values()):
        return None
    if getattr(mode, "name", mode) not in ("UNCHANGED", "RGB"):
        return None
    if len(formats) > 1 and not isinstance(input, torch.Tensor):
        input = sys.modules["torchvision.io.image"].read_file(str(input))
    is_bytes = type(input) is torch.Tensor and input.dtype is torch.uint8 and input.ndim == 1
    return input.numpy().tobytes() if is_bytes and input.is_cpu else None


def _read_rgb(format: str, content: bytes) -> Node | None:
    if format == "PNG":
        pixels = png.decode(content)
        return Node.of_pixels(pixels) if pixels is not None and pixels.shape[2:] == (3,) else None
    if not decodes_alike("torchvision", _decode_with_torchvision):
        return None
    return (scanned := jpeg.scan(content)) and Node.of_jpeg(*scanned)


def _decode_with_torchvision(content: bytes) -> torch.Tensor:
    file = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    return sys.modules["torchvision.io.image"].decode_jpeg(file).permute(1, 2, 0)


def _install_pillow(_: ModuleType) -> None:
    hook(ImageFile.ImageFile, "load", _load)


def _install_torchvision(module: ModuleType) -> None:
    hook(module, "decode_image", partial(_decode_tensor, ("JPEG", "PNG")))
    hook(module, "decode_jpeg", partial(_decode_tensor, ("JPEG",)))
    hook(module, "decode_png", partial(_decode_tensor, ("PNG",)))


INSTALLERS = {"PIL.ImageFile": _install_pillow, "torchvision.io.image": _install_torchvision}
