"""Collects a run of compiled steps, and makes the task that runs them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.calling.calls import Call
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.codegen.effects import lower_paint
from ffcv_bridge.codegen.flow import Lowering, list_effects
from ffcv_bridge.codegen.image_state import View
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.samples import to_numpy_dtype, to_tensor, to_torch_dtype
from ffcv_bridge.ir.spec import STORED_IMAGE, SampleSpec
from ffcv_bridge.kernels.colour import store
from ffcv_bridge.kernels.geometry import render
from ffcv_bridge.kernels.vm import control
from ffcv_bridge.kernels.vm.jit import Instruction
from ffcv_bridge.kernels.vm.machine import Program
from ffcv_bridge.plan.graph import ReadImages
from ffcv_bridge.runtime.tasks.program import GivenImages, Output, RunProgram, StoredImages


class ProgramBuilder:
    """Keeps the image in uint8 for as long as it can.

    Pointwise steps pile up in one table, which is applied as the result is stored, and boxes that
    follow are painted on the stored result. Only a step that needs the table's values applies it
    earlier, and from there on the image is in floats.
    """

    def __init__(self, source: StoredImages | GivenImages, view: View) -> None:
        self._source, self._view = source, view
        self._code: list[tuple[Instruction, str]] = []  # Each with the site of its step.
        self._site = ""
        self._table: torch.Tensor | None = None  # What became of the levels, as an HWC image.
        self._paints: list[tuple[Sequence[Any], str, int]] = []  # Reading, site and salt.

    @classmethod
    def start_reading(cls, action: ReadImages, site: str, salt: int) -> "ProgramBuilder":
        builder = cls(StoredImages(action.stored), View(3, is_decoded=False, fast=action.fast))
        builder.add(action.descriptions, site, salt)
        return builder

    @classmethod
    def start_from(cls, site: str, spec: SampleSpec) -> "ProgramBuilder":
        return cls(GivenImages(site, spec), View(spec.channels, to_numpy_dtype(spec.dtype).type))

    def can_add(self, reading: Sequence[Any]) -> bool:
        dtype = to_torch_dtype(self._view.element) if self._table is None else self._table.dtype
        match reading:
            case [d.LookUpTable(mean)]:
                is_known = mean is not None and dtype == torch.float32
                return is_known or reading[0] == d.UNCHANGED or self._has_levels
        return dtype in (torch.uint8, torch.float32) or self._keeps_table(reading)

    def add(self, reading: Sequence[Any], site: str, salt: int, call: Call | None = None) -> None:
        """Raises `Declined` if there is no kernel for the reading on this image."""
        self._site = site
        match reading:
            case [d.UNCHANGED]:
                return
            case [d.LookUpTable()] if self._has_levels:
                assert call is not None
                self._extend_table(call)
                return
        if self._table is not None and self._only_paints(reading):
            self._paints.append((reading, site, salt))
            return
        if not self._keeps_table(reading):
            self._apply_table()
        self._lower(Lowering(), reading, site, salt)

    def finish(self, spec: SampleSpec) -> RunProgram:
        """Return the task that stores results of `spec`."""
        return self._make_task([self._store(spec, 0)])

    def finish_branches(
        self, branches: Sequence[tuple["ProgramBuilder", SampleSpec]]
    ) -> RunProgram:
        """Return one task that goes on with each of `branches`, while the image is in the cache."""
        self._apply_table()
        self._render()
        self._emit(control.keep_image())
        outputs = []
        for number, (branch, spec) in enumerate(branches):
            outputs.append(branch._store(spec, number))
            self._emit(control.resume_image())
            self._code += branch._code
        return self._make_task(outputs)

    @property
    def _has_levels(self) -> bool:
        """Whether the image is still made of levels and the table alone."""
        return self._view.element == np.uint8 and not self._paints

    @staticmethod
    def _only_paints(reading: Sequence[Any]) -> bool:
        return all(isinstance(leaf, d.Paint) for leaf in list_effects(reading))

    def _keeps_table(self, reading: Sequence[Any]) -> bool:
        """Whether the table can wait until after the reading."""
        if self._table is None or self._only_paints(reading):
            return True
        keeps_black = not self._table[0, 0].any()

        def only_moves(leaf: d.Description) -> bool:
            if isinstance(leaf, d.Crop) and leaf.border and leaf.border.mode == "constant":
                return keeps_black and not any(leaf.border.fill)
            return isinstance(leaf, d.Crop | d.Flip | d.RandomWindow)

        return not self._paints and all(map(only_moves, list_effects(reading)))

    def _extend_table(self, call: Call) -> None:
        levels = torch.arange(256, dtype=torch.uint8)[None, :, None].repeat(
            1, 1, self._view.channels
        )
        convert = Conversion(call.conversion.kind, "hwc", None, call.conversion.tensor_class)
        sample = convert((levels if self._table is None else self._table).clone())
        sample = find_adapter(call.transform).call(call.transform, sample)
        is_tensor = isinstance(sample, torch.Tensor)
        table = sample.as_subclass(torch.Tensor).movedim(0, 2) if is_tensor else to_tensor(sample)
        self._table = None if table.dtype == torch.uint8 and table.equal(levels) else table

    def _describe_table(self) -> dict[str, Any]:
        assert self._table is not None
        bits = self._table[0].T.contiguous().view(torch.uint8).numpy()
        return {"table": bits, "element": f"u{self._table.dtype.itemsize}"}

    def _apply_table(self) -> None:
        if self._table is not None:
            self._render()
            self._emit(store.apply_table(**self._describe_table()))
            self._view = replace(self._view, element=to_numpy_dtype(self._table.dtype).type)
            self._table = None
            self._lower_paints(Lowering())

    def _lower_paints(self, lowering: Lowering) -> None:
        while self._paints:
            self._lower(lowering, *self._paints.pop(0))

    def _store(self, spec: SampleSpec, number: int) -> Output:
        self._render()
        self._emit(store.open_result(number=number))
        dtype = to_torch_dtype(self._view.element) if self._table is None else self._table.dtype
        is_tensor = spec.kind == "tensor"
        planar = is_tensor and not spec.output.wants_interleaved
        if self._table is not None:
            self._emit(store.store_through_table(planar=planar, **self._describe_table()))
        elif planar:
            self._emit(store.store_planes(element=self._view.element))
        else:
            self._emit(store.store_pixels())
        self._lower_paints(Lowering(partial(lower_paint, dtype=dtype, planar=planar)))
        stored = dtype if is_tensor else to_numpy_dtype(dtype)
        return Output(self._view.channels, stored, is_tensor and not planar, self._view.size)

    def _make_task(self, outputs: list[Output]) -> RunProgram:
        code, source = self._code, self._source
        if isinstance(source, GivenImages) and source.is_planar:
            element = to_numpy_dtype(source.spec.dtype)
            code = [(render.interleave_planes(element=element), source.site), *code]
        instructions, sites = zip(*code, strict=True)
        return RunProgram(source, Program(instructions), sites, tuple(outputs))

    def _lower(self, lowering: Lowering, reading: Sequence[Any], site: str, salt: int) -> None:
        instructions, self._view = lowering.lower(reading, self._view, salt)
        self._code += [(each, site) for each in instructions]

    def _render(self) -> None:
        instructions, self._view = self._view.render()
        self._emit(*instructions)

    def _emit(self, *instructions: Instruction) -> None:
        self._code += [(each, self._site) for each in instructions]


def read_whole_images(stored: StoredField) -> RunProgram:
    site = f"Field {stored.name!r}"
    return ProgramBuilder.start_reading(ReadImages(stored), site, 0).finish(STORED_IMAGE)
