"""Collects the readings of consecutive steps into one program."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from ffcv_bridge.compiler.codegen.dispatch import Scope, lower
from ffcv_bridge.compiler.codegen.executable import Executable, Output, ResultLayout
from ffcv_bridge.compiler.codegen.image_state import Code, ImageState
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour import store, tones
from ffcv_bridge.compiler.kernels.geometry import render
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm import control
from ffcv_bridge.compiler.kernels.vm.jit import Instruction
from ffcv_bridge.compiler.kernels.vm.machine import Program


class ProgramPart(NamedTuple):
    """The arguments of one call of `ProgramBuilder.add`."""

    reading: d.Reading
    site: str = ""
    salt: int = 0


@dataclass(frozen=True)
class ProgramBuilder:
    """An unfinished program. It is immutable, so a declined reading leaves it unchanged.

    A `Paint` that follows a look-up table is deferred, and applied to the stored result.
    """

    source: PixelFormat
    image: ImageState
    site: str = ""  # Names the last step in error messages.
    code: tuple[tuple[Instruction, str], ...] = ()  # Each instruction, with the site of its step.
    paints: tuple[tuple[d.Description, Scope, str], ...] = ()
    parts: tuple[ProgramPart, ...] = ()  # All that has been added.

    @classmethod
    def start(cls, source: PixelFormat, site: str = "") -> Self:
        """Start from an image in memory."""
        return cls(source, ImageState(source._replace(is_planar=False)), site)

    @classmethod
    def start_decoding(cls, uses_fast_dct: bool = False) -> Self:
        """Start from an RGB image that may still be a JPEG."""
        pixels = PixelFormat(3)
        return cls(pixels, ImageState(pixels, is_decoded=False, uses_fast_dct=uses_fast_dct))

    def add(self, reading: d.Reading, site: str = "", salt: int = 0) -> Self:
        """Append a reading. Raises `Declined` if it has no kernel for this image."""
        builder = replace(self, site=site, parts=(*self.parts, ProgramPart(reading, site, salt)))
        for number, description in enumerate(reading):
            scope = Scope(salt).enter(number)
            only_paints = all(type(effect) is d.Paint for effect in d.list_effects((description,)))
            if builder.image.table is not None and only_paints:
                builder = replace(builder, paints=(*builder.paints, (description, scope, site)))
            elif description != d.UNCHANGED:
                builder = builder._materialize() if builder.paints else builder
                builder = builder._emit(lower(description, builder.image, scope))
        return builder

    def start_fragment(self, skipped: int) -> Self:
        """Give what is added next its own key and arguments, after `skipped` bytes of others'."""
        builder = self._materialize() if self.paints else self
        return builder._append(control.start_fragment(skipped=skipped))

    def drop_table(self) -> Self:
        """Leave out the last look-up table, so that the result is the uint8 that it would map."""
        return replace(self, image=replace(self.image, table=None))

    def request_kernels(self) -> None:
        """Request the kernels of the deferred work too, without waiting for any to be compiled."""
        self._store("channels_last", 0)

    def finish(self, layout: ResultLayout = "array") -> Executable:
        builder, output = self._store(layout, 0)
        return builder._link([output])

    def finish_branches(self, branches: Sequence[tuple[Self, ResultLayout]]) -> Executable:
        """Return one program that continues with each branch while the image is in the cache."""
        builder = self._materialize()._append(control.keep_image())
        outputs = []
        for number, (branch, layout) in enumerate(branches):
            branch, output = branch._store(layout, number)
            builder = builder._append(control.resume_image())
            builder = replace(builder, code=builder.code + branch.code)
            outputs.append(output)
        return builder._link(outputs)

    def _materialize(self) -> Self:
        return self._emit(self.image.materialize())._paint()

    def _paint(self) -> Self:
        builder = replace(self, paints=())
        for description, scope, site in self.paints:
            builder = replace(builder, site=site)._emit(lower(description, builder.image, scope))
        return replace(builder, site=self.site)

    def _store(self, layout: ResultLayout, number: int) -> tuple[Self, Output]:
        image = self.image
        is_planar = layout == "tensor"
        if image.table is not None:
            storing = image.table.store(is_planar)
        elif is_planar:
            storing = store.store_planes(element=image.pixels.element)
        else:
            storing = store.store_pixels()
        result = PixelFormat(image.pixels.channels, image.dtype, True, is_planar)
        code = [store.open_result(number=number), storing]
        if storing.kernel is store.store_pixels and image.is_rendered and not image.is_decoded:
            code.insert(1, image.decode(is_result=True))
        else:
            code = image.render()[0] + code
        builder = self._emit((code, ImageState(result)))._paint()
        return builder, Output(result.channels, result.dtype, layout, image.size)

    def _link(self, outputs: list[Output]) -> Executable:
        code = self.code
        bookkeeping = control.start_fragment, store.open_result
        work = [pair for pair in code if pair[0].kernel not in bookkeeping]
        kernels = [instruction.kernel for instruction, _ in work]
        if self.source.is_planar and kernels == [tones.normalize, store.store_planes]:
            normalize, site = work[0]  # It need not go through HWC.
            code = code[-2], (store.store_normalized_planes(**normalize.settings), site)
        elif self.source.is_planar:
            code = ((render.interleave_planes(element=self.source.element), code[0][1]), *code)
        instructions, sites = zip(*code, strict=True)
        return Executable(self.source, Program(instructions), sites, tuple(outputs))

    def _append(self, instruction: Instruction) -> Self:
        return self._emit(([instruction], self.image))

    def _emit(self, code: Code) -> Self:
        added = tuple((instruction, self.site) for instruction in code[0])
        return replace(self, code=self.code + added, image=code[1])
