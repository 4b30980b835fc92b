"""Fragments of programs, and the cache of the programs that sequences of them make."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from ffcv_bridge.codegen.builder import Part, ProgramBuilder
from ffcv_bridge.codegen.executable import Executable, ResultLayout
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.spec import InputSpec
from ffcv_bridge.kernels.lowering import PixelFormat

MAX_PREFIXES = 2048  # The cache starts afresh once it has built this many.
_SAME_SIZE = (-1, -2)  # Stands for the input's size, while lowering finds the result's.
_built = itertools.count(1)


class Fragment:
    """Readings that are recorded together, with one key and one block of run-time arguments.

    Raises `Declined` if there is no kernel for them on images of format `pixels`.
    """

    def __init__(
        self, parts: Sequence[Part], pixels: PixelFormat, result: InputSpec, argument_bytes: int = 0
    ) -> None:
        self.parts, self.result, self.argument_bytes = parts, result, argument_bytes
        builder = ProgramBuilder.start(pixels)
        builder = replace(builder, image=replace(builder.image, size=_SAME_SIZE))
        for part in parts:
            builder = builder.add(*part)
        self._alone = builder.finish()  # Also raises `Declined`, now rather than when it runs.
        self.dtype: torch.dtype = builder.image.dtype
        effects = [each for part in parts for each in d.list_effects(part.reading)]
        self._size = None if any(map(_may_fail, effects)) else builder.image.size

    def find_size(self, size: tuple[int, int], key: int) -> tuple[int, int]:
        """Return the result's size, if there are no run-time arguments. Raises `SampleError`."""
        if self._size is None:
            return self._alone.measure(size, key)
        return size if self._size == _SAME_SIZE else self._size


def _may_fail(effect: d.Description) -> bool:
    """Whether it may reject an image's size. The code should learn that from the call itself."""
    return isinstance(effect, d.Crop)


class Prefix:
    """The program for a sequence of fragments. Prefixes form a tree, which is the cache.

    A branch is freed with its fragment, so the programs of an earlier epoch do not pile up.
    """

    def __init__(self, builder: ProgramBuilder, argument_bytes: int = 0) -> None:
        self._builder, self._argument_bytes = builder, argument_bytes
        self._children = weakref.WeakKeyDictionary[Fragment, Prefix]()
        self._executables: dict[ResultLayout, Executable] = {}
        self.is_shared = False  # Whether the last image that got this far was used several times.

    def extend(self, fragment: Fragment) -> "Prefix":
        if (child := self._children.get(fragment)) is None:
            builder = self._builder.start_fragment(self._argument_bytes)
            for part in fragment.parts:
                builder = builder.add(*part)
            child = self._children[fragment] = Prefix(builder, fragment.argument_bytes)
            if next(_built) % MAX_PREFIXES == 0:
                find_root.cache_clear()
        return child

    def finish(self, layout: ResultLayout) -> Executable:
        if layout not in self._executables:
            self._executables[layout] = self._builder.finish(layout)
        return self._executables[layout]


@cache
def find_root(pixels: PixelFormat | None) -> Prefix:
    """Return the empty program for images of that format, or for JPEGs if it is None."""
    return Prefix(ProgramBuilder.start(pixels) if pixels else ProgramBuilder.start_decoding())
