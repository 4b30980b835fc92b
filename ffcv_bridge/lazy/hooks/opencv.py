"""Lets OpenCV's `imread` and `imdecode` use our decoders. The results are real arrays.

These are native functions, whose code cannot be replaced. So `cv2` has ours under their names, but
only during a compiled call: a reference to the original would otherwise fail to pickle.
"""

import os
import sys
from collections.abc import Callable
from functools import cache
from types import BuiltinFunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from ffcv_bridge.compiler.kernels.jpeg import files as jpeg
from ffcv_bridge.compiler.kernels.jpeg.markers import list_header
from ffcv_bridge.compiler.kernels.png import files as png
from ffcv_bridge.lazy.hooks.files import JPEG_SIGNATURE, decodes_alike, note_decoding
from ffcv_bridge.lazy.scope import limit_memory, scope

Result = TypeVar("Result")

_UNCHANGED = -1
_GREY = 0
_BGR = 1
_IGNORE_ORIENTATION = 128
_RGB = 256
_PNG_SIGNATURE = b"\x89PN"
_PNG_COLOUR_TYPE = 25  # The byte's position in the file.
# The flags for which OpenCV gives the stored values, by a PNG's colour type.
_PNG_FLAGS = {0: (_UNCHANGED, _GREY), 2: (_UNCHANGED, _BGR, _RGB), 6: (_UNCHANGED,)}
_APP1 = 0xE1

_originals: dict[str, Any] = {}


def call_with_our_decoders(function: Callable[[], Result]) -> Result:
    if not _originals:
        return function()
    names = vars(sys.modules["cv2"])
    replaced = [name for name, original in _originals.items() if names[name] is original]
    try:
        names.update({name: _HOOKS[name] for name in replaced})
        return function()
    finally:
        names.update({name: _originals[name] for name in replaced if names[name] is _HOOKS[name]})


def imread(*args: object, **kw: object) -> Any:
    return _call("imread", _read_file, args, kw)


def imdecode(*args: object, **kw: object) -> Any:
    return _call("imdecode", _read_buffer, args, kw)


_HOOKS = {"imread": imread, "imdecode": imdecode}


def _call(name: str, read: Callable[..., tuple[bytes, Any]], args: Any, kw: Any) -> Any:
    if scope.is_active:
        try:
            content, flags = read(*args, **kw)
        except (OSError, TypeError, ValueError):  # OpenCV has its own answer.
            return _originals[name](*args, **kw)
        limit_memory()
        if type(flags) is int and (pixels := _decode(content, flags)) is not None:
            note_decoding("OpenCV", is_ours=True)
            return pixels
        note_decoding("OpenCV", is_ours=False)
    return _originals[name](*args, **kw)


def _read_file(filename: Any, flags: Any = _BGR) -> tuple[bytes, Any]:
    if not (isinstance(filename, str | os.PathLike) and os.path.isfile(filename)):
        return b"", flags
    with open(filename, "rb", buffering=0) as file:
        is_ours = os.pread(file.fileno(), 3, 0) in (JPEG_SIGNATURE, _PNG_SIGNATURE)
        return file.readall() if is_ours else b"", flags


def _read_buffer(buf: Any, flags: Any) -> tuple[bytes, Any]:
    is_bytes = type(buf) is np.ndarray and buf.dtype == np.uint8 and buf.flags.c_contiguous
    return buf.tobytes() if is_bytes and buf.shape[1:] in ((), (1,)) else b"", flags


def _decode(content: bytes, flags: int) -> np.ndarray | None:
    colours = flags if flags == _UNCHANGED else flags & ~_IGNORE_ORIENTATION
    if colours == _RGB and not hasattr(sys.modules["cv2"], "IMREAD_COLOR_RGB"):
        return None
    order: Any = "RGB" if colours == _RGB else "BGR"
    if content.startswith(_PNG_SIGNATURE) and len(content) > _PNG_COLOUR_TYPE:
        is_as_stored = colours in _PNG_FLAGS.get(content[_PNG_COLOUR_TYPE], ())
        return png.decode(content, order) if is_as_stored else None
    if colours not in (_UNCHANGED, _BGR, _RGB) or not content.startswith(JPEG_SIGNATURE):
        return None
    if not decodes_alike("OpenCV", lambda probe: _decode_with_opencv(probe, _BGR)[..., ::-1]):
        return None
    if (pixels := jpeg.decode(content, order)) is None:
        return None
    return _orient(pixels, metadata, flags) if (metadata := _find_app1(content)) else pixels


def _decode_with_opencv(content: bytes, flags: int) -> Any:
    return _originals["imdecode"](np.frombuffer(content, np.uint8), flags)


def _find_app1(content: bytes) -> bytes:
    """Return the segments of a sound JPEG that may hold Exif data."""
    segments = (segment for segment in list_header(content) if segment.marker == _APP1)
    return b"".join(content[segment.start : segment.stop] for segment in segments)


def _orient(pixels: np.ndarray, metadata: bytes, flags: int) -> np.ndarray | None:
    """OpenCV's own parser reads the metadata, in a tiny JPEG whose corners then tell the turn."""
    cv2 = sys.modules["cv2"]
    probe = _make_probe()
    turned = _decode_with_opencv(probe[:2] + metadata + probe[2:], flags)
    if turned is None:
        return None
    if turned.shape[0] > turned.shape[1]:
        pixels = cv2.transpose(pixels)
    corners = np.atleast_3d(turned)[[0, 0, -1, -1], [0, -1, 0, -1], 0]
    flip = (None, 1, 0, -1)[corners.argmax()]
    return pixels if flip is None else cv2.flip(pixels, flip)


@cache
def _make_probe() -> bytes:
    """A wide image whose top left corner is white."""
    pixels = np.zeros((8, 16, 3), np.uint8)
    pixels[:4, :4] = 255
    return sys.modules["cv2"].imencode(".jpg", pixels)[1].tobytes()


def _install(cv2: ModuleType) -> None:
    """A program that has replaced one of the functions keeps its replacement."""
    if type(cv2.imdecode) is BuiltinFunctionType:
        for name in _HOOKS:
            if type(function := getattr(cv2, name)) is BuiltinFunctionType:
                _originals[name] = function


INSTALLERS = {"cv2": _install}
