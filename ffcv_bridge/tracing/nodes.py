"""Nodes: immutable images that are a source followed by fragments, and are computed on demand."""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.codegen.executable import ResultLayout, Source
from ffcv_bridge.ir.samples import (
    PLAIN_MODES,
    Deferred,
    find_address,
    result_allocator,
    to_numpy_dtype,
)
from ffcv_bridge.ir.spec import InputSpec
from ffcv_bridge.kernels.lowering import PixelFormat
from ffcv_bridge.tracing.programs import Fragment, Prefix, find_root

PIL_SPECS = {channels: InputSpec("pil", channels=channels) for channels in (1, 3)}
UINT8_PIXELS = {channels: PixelFormat(channels) for channels in (1, 3)}

find_numpy_dtype: Callable[[torch.dtype], np.dtype] = cache(to_numpy_dtype)


class Node(Deferred):
    """Each node holds its own key and arguments, so its pixels do not depend on when they are made.

    That leaves us free to choose which nodes keep their pixels: those that several results use.
    """

    def __init__(self, spec: InputSpec, dtype: torch.dtype, size: tuple[int, int], prefix: Prefix):
        self.spec, self.dtype, self.size, self._prefix = spec, dtype, size, prefix
        self._parent: Any = None
        self._fragment: Any = None
        self._block = b""  # The fragment's key, then its arguments.
        self._source: Source | None = None
        self._was_used = False

    @classmethod
    def start(cls, source: Source, spec: InputSpec) -> Self:
        node = cls(spec, source.pixels.dtype, source.size, _find_root(source))
        node._source = source
        return node

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> Self:
        """Start from a contiguous uint8 array that nothing will change, as a PIL image."""
        channels = pixels.shape[2] if pixels.ndim == 3 else 1
        source = Source(pixels, pixels.shape[:2], UINT8_PIXELS[channels])
        return cls.start(source, PIL_SPECS[channels])

    def then(
        self,
        fragment: Fragment,
        key: int = 0,
        arguments: bytes = b"",
        size: tuple[int, int] | None = None,
    ) -> "Node":
        """Return this image after `fragment`. Raises `SampleError` if its size does not suit."""
        size = size or fragment.find_size(self.size, key)
        node = Node(fragment.result, fragment.dtype, size, self._prefix.extend(fragment))
        node._parent, node._fragment = self, fragment
        node._block = key.to_bytes(8, "little") + arguments
        return node

    def starts_from_jpeg(self) -> bool:
        """Whether no pixels have been made yet for this node or its ancestors."""
        source = self._find_start()._source
        return source is not None and source.is_jpeg

    def describe_memory(self) -> tuple[tuple[int, ...], Any]:
        if self.spec.kind == "tensor":
            return (self.spec.channels, *self.size), self.dtype
        return (*self.size, self.spec.channels), find_numpy_dtype(self.dtype)

    def write(self, address: int, interleaved: bool = False) -> None:
        is_planar = self.spec.kind == "tensor" and not interleaved
        self._write(address, "tensor" if is_planar else "array", self._keep_shared())

    def evaluate(self) -> Any:
        if self.spec.kind == "pil":
            return Image.frombytes(
                PLAIN_MODES[self.spec.channels], self.size[::-1], self.keep().data
            )
        value, address = result_allocator.get()(*self.describe_memory())
        self.write(address)
        is_plain = self.spec.kind == "numpy" or self.spec.tensor_class is torch.Tensor
        return value if is_plain else value.as_subclass(self.spec.tensor_class)

    def keep(self) -> np.ndarray:
        """Return the HWC pixels of a PIL image, which later results then start from."""
        if self._source is None or self._source.is_jpeg:
            self._keep(self._keep_shared())
        assert self._source is not None
        return self._source.memory.reshape(*self.size, -1)

    def copy_pixels(self) -> np.ndarray:
        """Return the HWC pixels of a PIL image, in an array that is the caller's own."""
        if self._prefix.is_shared:
            return self.keep().copy()
        pixels = np.empty((*self.size, self.spec.channels), np.uint8)
        self.write(find_address(pixels))
        return pixels

    def _keep(self, start: "Node") -> None:
        pixels = np.empty((*self.size, self.spec.channels), np.uint8)
        self._write(find_address(pixels), "array", start)
        self._source = Source(pixels, self.size, UINT8_PIXELS[self.spec.channels])

    def _keep_shared(self) -> "Node":
        """Return the nearest node with a source, after giving one to those that others will need.

        The code has not asked for those other results yet, so the previous sample is our guide.
        """
        path, node = [], self
        while not node._was_used and node._source is None:
            path.append(node)
            node = node._parent
        if node._was_used:
            node._prefix.is_shared = True
            if node._source is None or node._source.is_jpeg:
                node._keep(node._find_start())
        else:
            path.append(node)
        start = node
        for each in reversed(path):
            is_shared, each._prefix.is_shared = each._prefix.is_shared, False
            each._was_used = True
            is_pending = each._source is None or each._source.is_jpeg
            if is_shared and is_pending and each is not self and each.spec.kind == "pil":
                each._keep(start)
                start = each
        return start

    def _find_start(self) -> "Node":
        node = self
        while node._source is None:
            node = node._parent
        return node

    def _write(self, address: int, layout: ResultLayout, start: "Node") -> None:
        path, node = [], self
        while node is not start:
            path.append(node)
            node = node._parent
        path.reverse()
        assert start._source is not None
        prefix = _find_root(start._source)
        for node in path:
            prefix = prefix.extend(node._fragment)
        arguments = b"".join([node._block for node in path])
        prefix.finish(layout).run_one(start._source, address, arguments)


def _find_root(source: Source) -> Prefix:
    return find_root(None if source.is_jpeg else source.pixels)
