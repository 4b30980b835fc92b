"""Fragments of programs, and the cache of the programs that sequences of them make."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce

import torch

from ffcv_bridge.adapters.calling.torch_state import default_torch_state
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder, ProgramPart
from ffcv_bridge.compiler.codegen.executable import Executable, ResultLayout
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import InputSpec
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.lazy.scope import run_unhooked
from ffcv_bridge.utils.caching import cached_property

MAX_PREFIXES = 8192  # The cache starts afresh once it has built this many.
_SAME_SIZE = (-1, -2)  # Stands for the input's size, while lowering finds the result's.
_built = itertools.count(1)


class Fragment:
    """Readings that are recorded together, with one key and one block of run-time arguments."""

    def __init__(
        self,
        parts: Sequence[ProgramPart],
        given: InputSpec,
        result: InputSpec,
        argument_bytes: int = 0,
    ) -> None:
        self.parts = parts
        self.result = result
        self.argument_bytes = argument_bytes
        self.dtype: torch.dtype = getattr(torch, result.dtype)
        self._given = given

    def find_size(self, size: tuple[int, int], key: int) -> tuple[int, int]:
        """Return the result's size, if there are no run-time arguments. Raises `SampleError`."""
        sizing = self._sizing
        if isinstance(sizing, Executable):
            return sizing.measure(size, key)
        return size if sizing == _SAME_SIZE else sizing

    @cached_property
    def _sizing(self) -> tuple[int, int] | Executable:
        """The size of every result, or else the program whose dry run finds it."""
        effects = [effect for part in self.parts for effect in d.list_effects(part.reading)]
        if all(isinstance(effect, d.SameShape) for effect in effects):
            return _SAME_SIZE
        pixels = PixelFormat(self._given.channels, getattr(torch, self._given.dtype))
        builder = ProgramBuilder.start(pixels)
        builder = _add(replace(builder, image=replace(builder.image, size=_SAME_SIZE)), self.parts)
        # A crop may reject an image's size. The code should learn that from the call itself.
        may_fail = any(isinstance(effect, d.Crop) for effect in effects)
        return builder.finish() if may_fail or builder.image.size is None else builder.image.size


def _add(builder: ProgramBuilder, parts: Sequence[ProgramPart]) -> ProgramBuilder:
    """Look-up tables are made here, by the libraries' own code."""

    def add_all() -> ProgramBuilder:
        extended = builder
        for part in parts:
            extended = extended.add(*part)
        return extended

    with default_torch_state():
        return run_unhooked(add_all)


class Prefix:
    """The program for a sequence of fragments. Prefixes form a tree, which is the cache."""

    def __init__(self, builder: ProgramBuilder, argument_bytes: int = 0) -> None:
        self._builder = builder
        self._argument_bytes = argument_bytes
        self._children: dict[Fragment, Prefix | str] = {}
        self._executables: dict[tuple[tuple[Fragment, ...], ResultLayout], Executable] = {}

    def extend(self, fragment: Fragment) -> "Prefix":
        """Raises `Declined` if there is no kernel for the fragment at this point."""
        if (child := self._children.get(fragment)) is None:
            child = self._children[fragment] = self._build(fragment)
        if isinstance(child, str):
            raise d.Declined(child)
        return child

    def has_room(self, fragment: Fragment, limit: int) -> bool:
        """Whether `fragment` follows it already, or fewer than `limit` others do."""
        return len(self._children) < limit or fragment in self._children

    def find_executable(self, fragments: tuple[Fragment, ...], layout: ResultLayout) -> Executable:
        """Return the finished program of this prefix followed by `fragments`."""
        if (executable := self._executables.get((fragments, layout))) is None:
            builder = reduce(Prefix.extend, fragments, self)._builder
            executable = self._executables[fragments, layout] = builder.finish(layout)
        return executable

    def _build(self, fragment: Fragment) -> "Prefix | str":
        if next(_built) % MAX_PREFIXES == 0:
            find_root.cache_clear()
        try:
            builder = _add(self._builder.start_fragment(self._argument_bytes), fragment.parts)
        except d.Declined as declined:
            return str(declined)
        return Prefix(builder, fragment.argument_bytes)


@cache
def find_root(pixels: PixelFormat | None) -> Prefix:
    """Return the empty program for images of that format, or for JPEGs if it is None."""
    return Prefix(ProgramBuilder.start(pixels) if pixels else ProgramBuilder.start_decoding())
