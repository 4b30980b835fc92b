"""Nodes: immutable images that are a source followed by fragments, and are computed on demand."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.compiler.codegen.executable import ResultLayout, SourceImage
from ffcv_bridge.compiler.ir.samples import (
    PLAIN_MODES,
    Deferred,
    Kind,
    allocate_private,
    find_address,
    name_dtype,
    to_numpy_dtype,
)
from ffcv_bridge.compiler.ir.spec import InputSpec
from ffcv_bridge.compiler.kernels.jpeg.files import Scanned, decode_image
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.lazy.programs import Fragment, Prefix, find_root
from ffcv_bridge.lazy.scope import scope

MAX_CHANNELS = 4
KERNEL_DTYPES = ("uint8", "float32")
_MAX_DEPTH = 64  # Longer sequences are cut, as each prefix of one has a program in the cache.
_NO_KEY = bytes(8)

find_numpy_dtype: Callable[[torch.dtype], np.dtype] = cache(to_numpy_dtype)
make_spec: Callable[[Kind, str, int], InputSpec] = cache(InputSpec)


@cache
def find_pixel_format(channels: int, dtype: str = "uint8", is_planar: bool = False) -> PixelFormat:
    return PixelFormat(channels, getattr(torch, dtype), is_planar=is_planar and channels > 1)


class Node(Deferred):
    """Each node holds its own key and arguments, so its pixels do not depend on when they are made.

    That leaves us free to choose which nodes keep their pixels: those that several results use.
    """

    __slots__ = (
        *("spec", "dtype", "size", "prefix", "_parent", "_fragment", "_block", "_source"),
        *("_depth", "_children", "_was_used"),
    )

    def __init__(
        self,
        spec: InputSpec,
        dtype: torch.dtype,
        size: tuple[int, int],
        prefix: Prefix,
        parent: Any = None,
        fragment: Any = None,
        block: bytes = b"",
    ) -> None:
        self.spec = spec
        self.dtype = dtype
        self.size = size
        self.prefix = prefix
        self._parent = parent
        self._fragment = fragment
        self._block = block  # The fragment's key, then its arguments.
        self._source: SourceImage | None = None
        self._depth: int = 0 if parent is None else parent._depth + 1
        self._children = 0
        self._was_used = False

    @classmethod
    def start(cls, source: SourceImage, spec: InputSpec) -> Self:
        node = cls(spec, source.pixels.dtype, source.size, _find_root(source))
        node._source = source
        if fetch := scope.fetch:
            fetch.source_bytes += source.memory.nbytes
        return node

    @classmethod
    def of_pixels(cls, pixels: np.ndarray, kind: Kind = "pil", is_planar: bool = False) -> Self:
        """Start from a contiguous array that nothing will change. It is HWC, unless `is_planar`."""
        if is_planar:
            channels, height, width = pixels.shape
        else:
            height, width, channels = (*pixels.shape, 1)[:3]
        dtype = name_dtype(pixels.dtype)
        source = SourceImage(pixels, (height, width), find_pixel_format(channels, dtype, is_planar))
        return cls.start(source, make_spec(kind, dtype, channels))

    @classmethod
    def of_jpeg(cls, memory: np.ndarray, length: int, size: tuple[int, int]) -> Self:
        """Start from a sound RGB JPEG of `length` bytes, which its seek table may follow."""
        source = SourceImage(memory, size, find_pixel_format(3), length)
        return cls.start(source, make_spec("pil", "uint8", 3))

    def then(
        self,
        fragment: Fragment,
        key: int = 0,
        arguments: bytes = b"",
        size: tuple[int, int] | None = None,
    ) -> "Node":
        """Return this image after `fragment`. Raises `Declined`, or `SampleError` for its size."""
        if self._depth >= _MAX_DEPTH and self.dtype is torch.uint8:
            self.keep()
        prefix = self.prefix.extend(fragment)
        size = size or fragment.find_size(self.size, key)
        block = (key.to_bytes(8, "little") if key else _NO_KEY) + arguments
        self._children += 1
        if self._children == 2 and (fetch := scope.fetch):  # It will keep its pixels for both.
            fetch.source_bytes += math.prod(self.size) * self.spec.channels
        return Node(fragment.result, fragment.dtype, size, prefix, self, fragment, block)

    def as_kind(self, kind: Kind) -> "Node":
        """Return the same pixels, as another kind of value."""
        if kind == self.spec.kind:
            return self
        return self.then(_make_relabelling(self.spec, kind), size=self.size)

    @property
    def jpeg(self) -> bytes | None:
        """The file, if this is a JPEG as it was stored, and has not been decoded."""
        source = self._source
        return source.memory[: source.jpeg_size].tobytes() if source and source.is_jpeg else None

    @property
    def is_light(self) -> bool:
        return self._find_start()._source.is_jpeg  # type: ignore[union-attr]

    def describe_memory(self) -> tuple[tuple[int, ...], Any]:
        if self.spec.kind == "tensor":
            return (self.spec.channels, *self.size), self.dtype
        return (*self.size, self.spec.channels), find_numpy_dtype(self.dtype)

    def write(self, address: int, interleaved: bool = False) -> None:
        is_planar = self.spec.kind == "tensor" and not interleaved
        self._write(address, "tensor" if is_planar else "array", self._keep_shared())

    def evaluate(self) -> Any:
        if self.spec.kind == "pil":
            source = self._source
            if source and source.is_jpeg:
                jpeg = Scanned(source.memory, source.jpeg_size, source.size)
                if image := decode_image(jpeg):
                    return image
            mode = PLAIN_MODES[self.spec.channels]
            return Image.frombytes(mode, self.size[::-1], self.keep().data)
        value, address = allocate_private(*self.describe_memory())
        self.write(address)
        return value

    def copy_pixels(self) -> np.ndarray:
        """Return the HWC pixels, in an array that is the caller's own."""
        pixels = np.empty((*self.size, self.spec.channels), find_numpy_dtype(self.dtype))
        self.write(find_address(pixels), interleaved=True)
        return pixels

    def keep(self) -> np.ndarray:
        """Return the HWC pixels, which later results then start from."""
        if not self._has_pixels or self._source.pixels.is_planar:  # type: ignore[union-attr]
            self._keep(self._keep_shared())
        assert self._source is not None
        return self._source.memory.reshape(*self.size, -1)

    @property
    def _has_pixels(self) -> bool:
        return self._source is not None and not self._source.jpeg_size

    def _keep(self, start: "Node") -> None:
        pixels = np.empty((*self.size, self.spec.channels), find_numpy_dtype(self.dtype))
        self._write(find_address(pixels), "array", start)
        pixel_format = find_pixel_format(self.spec.channels, self.spec.dtype)
        self._source = SourceImage(pixels, self.size, pixel_format)
        self.prefix = find_root(pixel_format)
        self._depth = 0
        self._parent = None

    def _keep_shared(self) -> "Node":
        """Return the nearest node with a source, after giving one to those that others need too.

        Only uint8 pixels are kept, as a later look-up table may have to start from them.
        """
        path = [node := self]
        while node._source is None:
            path.append(node := node._parent)
        start = node
        for node in reversed(path):
            is_shared = node._was_used or node._children > (node is not self)
            if is_shared and node.dtype is torch.uint8 and not node._has_pixels:
                node._keep(start)
                start = node
            node._was_used = True
        return start

    def _find_start(self) -> "Node":
        node = self
        while node._source is None:
            node = node._parent
        return node

    def _write(self, address: int, layout: ResultLayout, start: "Node") -> None:
        blocks = []
        fragments = []
        node = self
        while node is not start:
            blocks.append(node._block)
            fragments.append(node._fragment)
            node = node._parent
        source = start._source
        assert source is not None
        executable = _find_root(source).find_executable(tuple(reversed(fragments)), layout)
        executable.run_one(source, address, b"".join(reversed(blocks)))


def _find_root(source: SourceImage) -> Prefix:
    return find_root(None if source.jpeg_size else source.pixels)


@cache
def _make_relabelling(given: InputSpec, kind: Kind) -> Fragment:
    return Fragment((), given, make_spec(kind, given.dtype, given.channels))
