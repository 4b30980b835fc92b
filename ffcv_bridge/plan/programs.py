"""Lowers a run of descriptions to one program of kernels."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import torch
from ffcv.libffcv import ctypes_resize
from PIL import Image

from ffcv_bridge.adapters import descriptions as d
from ffcv_bridge.adapters.calls import Call
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.adapters.samples import Conversion, to_tensor
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.kernels import decode, geometry, render, resample, store
from ffcv_bridge.kernels._jpeg import DECODE
from ffcv_bridge.kernels.jit import Instruction
from ffcv_bridge.kernels.machine import Program
from ffcv_bridge.plan.forms import STORED_IMAGE, Form
from ffcv_bridge.plan.steps import ReadImages
from ffcv_bridge.runtime.keys import hash_name
from ffcv_bridge.tasks.program import GivenImages, RunProgram, StoredImages

_RADII = {"bilinear": 1, "bicubic": 2}


class ProgramBuilder:
    """Collects steps, putting off all work on pixels for as long as it can.

    Crops, flips and one resize pile up in the view, which is then rendered in one go, decoding only
    what it needs. Pointwise steps pile up in one table, applied as the result is stored.
    """

    def __init__(self, source: StoredImages | GivenImages, form: Form, fast: bool = False) -> None:
        self._source, self._channels, self._fast = source, form.channels, fast
        self._instructions: list[Instruction] = []
        self._sites: list[str] = []
        self._site = ""
        self._is_decoded = isinstance(source, GivenImages)
        self._is_fresh = True  # The view is just its source.
        self._resampling: d.Resampling | None = None
        self._fill: tuple[int, ...] | None = None
        self._levels = torch.arange(256, dtype=torch.uint8)[None, :, None].repeat(
            1, 1, form.channels
        )
        self._table = self._levels  # What the steps so far make of the levels, as an HWC image.

    @classmethod
    def start_reading(cls, action: ReadImages, site: str, salt: int) -> "ProgramBuilder":
        builder = cls(StoredImages(action.stored), STORED_IMAGE, action.fast)
        builder.add(action.descriptions, site, salt)
        return builder

    @property
    def has_table(self) -> bool:
        return self._table.dtype != torch.uint8 or not torch.equal(self._table, self._levels)

    def can_add(self, descriptions: tuple[d.Description, ...]) -> bool:
        """The table comes last, so what follows a step in it must commute with it."""
        return not self.has_table or all(
            isinstance(each, d.Pointwise | d.Flip) for each in descriptions
        )

    def add(
        self,
        descriptions: tuple[d.Description, ...],
        site: str,
        salt: int,
        call: Call | None = None,
    ) -> None:
        self._site = site
        for number, description in enumerate(descriptions):
            if isinstance(description, d.Pointwise):
                assert call is not None
                self._extend_table(call)
            else:
                self._emit(self._lower(description, hash_name(salt, number)))
                self._is_fresh = False
            if self._resampling is not None and self._resampling.arithmetic == "ffcv":
                self._render()  # FFCV's resize can fold in no crop and no flip.

    def finish(self, form: Form) -> RunProgram:
        """Return the task that stores results of `form`."""
        self._render()
        is_tensor = form.kind == "tensor"
        planar = is_tensor and not form.home.wants_interleaved
        if self.has_table or planar:
            table = self._table[0].T.contiguous().view(torch.uint8).numpy()
            size = self._table.dtype.itemsize
            self._emit(store.store_through_table(table=table, item_size=size, planar=planar))
        else:
            self._emit(store.store_pixels())
        dtype = self._table.dtype if is_tensor else self._table.numpy().dtype
        program = Program(self._instructions)
        interleaved = is_tensor and not planar
        return RunProgram(self._source, program, self._sites, self._channels, dtype, interleaved)

    def _lower(self, description: d.Description, salt: int) -> Instruction:
        match description:
            case d.Flip(vertical, probability):
                return geometry.flip(salt=salt, vertical=vertical, probability=probability)
            case d.RandomWindow((min_scale, max_scale), (min_ratio, max_ratio)):
                scale = {"min_scale": min_scale, "max_scale": max_scale}
                ratio = {"min_ratio": min_ratio, "max_ratio": max_ratio}
                return geometry.cut_random_window(salt=salt, **scale, **ratio)
            case d.CenterSquare(fraction):
                return geometry.cut_center_square(fraction=fraction)
            case d.CenterCrop(height, width):
                self._pad_with((0,))
                return geometry.cut_center(height=height, width=width)
            case d.RandomCrop():
                self._pad_with(description.fill)
                return geometry.cut_random(salt=salt, **vars(description))
            case d.RandomShift(pixels, fill):
                self._pad_with(fill)
                return geometry.shift_randomly(salt=salt, pixels=pixels)
            case d.Resize(height, width, resampling):
                self._resample_with(resampling)
                return geometry.scale_to(height=height, width=width)
            case d.ResizeShortSide(short, max_long, resampling):
                self._resample_with(resampling)
                return geometry.scale_short_side(short=short or 0, max_long=max_long or 0)
        raise NotImplementedError(description)

    def _pad_with(self, fill: tuple[int, ...]) -> None:
        if self._fill not in (None, fill):
            self._render()
        self._fill = fill

    def _resample_with(self, resampling: d.Resampling) -> None:
        if not self._is_fresh:
            self._render()
        self._resampling = resampling

    def _render(self) -> None:
        if self._is_fresh and self._is_decoded:
            return
        resampling = self._resampling
        radius = _RADII.get(resampling.filter, 0) if resampling else 0
        fill = np.resize(np.array(self._fill or 0, np.uint8), self._channels)
        if not self._is_decoded:
            self._emit(decode.decode_view(decoder=DECODE, fast=self._fast, radius=radius))
        if resampling is None:
            self._emit(render.place_view(fill=fill))
        elif resampling.arithmetic == "ffcv":
            resizer = ctypes.cast(ctypes_resize, ctypes.c_void_p).value
            self._emit(resample.resample_with_ffcv(resizer=resizer))
        else:
            as_torch = resampling.arithmetic == "torch"
            swaps = not as_torch and _pillow_may_go_down_first()
            settings = {"int16": as_torch, "may_go_down_first": swaps}
            self._emit(resample.resample_view(radius=radius, fill=fill, **settings))
        self._is_decoded = self._is_fresh = True
        self._resampling = self._fill = None

    def _emit(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)
        self._sites.append(self._site)

    def _extend_table(self, call: Call) -> None:
        wanted = call.conversion
        sample: Any = Conversion(wanted.kind, "hwc", None, wanted.tensor_class)(self._table.clone())
        sample = find_adapter(call.transform).call(call.transform, sample)
        is_tensor = isinstance(sample, torch.Tensor)
        self._table = (
            sample.as_subclass(torch.Tensor).movedim(0, 2) if is_tensor else to_tensor(sample)
        )


def read_whole_images(stored: StoredField) -> RunProgram:
    site = f"Field {stored.name!r}"
    return ProgramBuilder.start_reading(ReadImages(stored), site, 0).finish(STORED_IMAGE)


@cache
def _pillow_may_go_down_first() -> bool:
    """Ask the installed Pillow, by resizing noise that shrinks mostly in height."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 16), np.uint8))
    across_first = image.resize((15, 64)).resize((15, 8))
    return image.resize((15, 8)).tobytes() != across_first.tobytes()
