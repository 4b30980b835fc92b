"""Tracks what is known about the image at one point of a program, and which work is deferred."""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.compiler.codegen.normalizations import fit_normalization
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import name_dtype
from ffcv_bridge.compiler.kernels.colour import store
from ffcv_bridge.compiler.kernels.geometry import render, resample
from ffcv_bridge.compiler.kernels.geometry.resample_floats import resample_in_floats
from ffcv_bridge.compiler.kernels.geometry.taps import Filter, Weights
from ffcv_bridge.compiler.kernels.jpeg import decode
from ffcv_bridge.compiler.kernels.jpeg._jpeg import DECODE
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.compiler.kernels.vm.jit import Instruction
from ffcv_bridge.compiler.kernels.vm.viewport import Edge

Code = tuple[list[Instruction], "ImageState"]  # Instructions, and the state after them.


@dataclass(frozen=True, eq=False)
class DeferredTable:
    """A look-up table: the result for each uint8 value and channel, as a 1 x 256 HWC tensor."""

    values: torch.Tensor

    @property
    def settings(self) -> dict[str, Any]:
        """Settings for the kernels that apply the table. They copy bits, so any dtype works."""
        bits = self.values[0].T.contiguous().view(torch.uint8).numpy()
        return {"table": bits, "element": f"u{self.values.dtype.itemsize}"}

    def store(self, is_planar: bool) -> Instruction:
        """Return the instruction that stores an image through this table."""
        is_rgb_float = self.values.dtype == torch.float32 and self.values.shape[2] == 3
        if is_rgb_float and (formula := fit_normalization(self.values[0].T.detach().numpy())):
            return store.store_normalized(planar=is_planar, **formula)
        return store.store_through_table(planar=is_planar, **self.settings)


@dataclass(frozen=True)
class ImageState:
    """Crops, flips, one resize and one border accumulate in the viewport, and render in one pass.

    Look-up tables that follow are composed into one. Unless a later description needs the mapped
    values, the image stays uint8, and the table is applied as the result is stored.
    """

    pixels: PixelFormat  # Before `table` is applied.
    size: d.Size = None
    is_decoded: bool = True
    uses_fast_dct: bool = False  # Decode with FFCV's inexact DCT.
    is_rendered: bool = True  # The viewport shows exactly its source.
    resampling: d.Resampling | None = None
    border: d.Border | None = None
    table: DeferredTable | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.pixels.dtype if self.table is None else self.table.values.dtype

    def compose(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "ImageState":
        """Return the state after `function` has been appended to a uint8 image's look-up table."""
        identity = torch.arange(256, dtype=torch.uint8)[None, :, None]
        identity = identity.repeat(1, 1, self.pixels.channels)
        values = function(identity.clone() if self.table is None else self.table.values.clone())
        if values.shape != identity.shape:  # The kernel would read past the table's end.
            raise d.Declined("it does not return one value for each input value")
        is_identity = values.dtype == torch.uint8 and values.equal(identity)
        return replace(self, table=None if is_identity else DeferredTable(values))

    def materialize(self) -> Code:
        """Do all deferred work: decode, render the viewport and apply the table."""
        instructions, image = self.render()
        if self.table is None:
            return instructions, image
        if self.dtype not in (torch.uint8, torch.float32):
            raise d.Declined(f"its input is {name_dtype(self.dtype)}")
        image = replace(image, pixels=self.pixels._replace(dtype=self.dtype), table=None)
        return [*instructions, store.apply_table(**self.table.settings)], image

    def render(self) -> Code:
        """Decode the image and render the viewport. The table stays deferred."""
        if self.is_rendered and self.is_decoded:
            return [], self
        border = self.border or d.Border()
        element = self.pixels.element
        filter = Filter[self.resampling.filter.upper()] if self.resampling else Filter.NONE
        if border.mode != "constant":
            filter = Filter.ANY
            drawing = render.fold_viewport(edge=Edge[border.mode.upper()], element=element)
        else:
            drawing = self._draw(filter, self.pixels.make_pixel(border.fill))
        after = replace(self, is_decoded=True, is_rendered=True, resampling=None, border=None)
        if self.is_decoded:
            return [drawing], after
        if self.resampling and self.resampling.arithmetic == "ffcv":
            filter = Filter.ANY
        return [self.decode(filter), drawing], after

    def decode(self, filter: Filter = Filter.NONE, is_result: bool = False) -> Instruction:
        return decode.decode_viewport(
            decoder=np.uintp(DECODE), fast=self.uses_fast_dct, filter=filter, is_result=is_result
        )

    def _draw(self, filter: Filter, fill: np.ndarray) -> Instruction:
        element = self.pixels.element
        if self.resampling is None:
            return render.place_viewport(fill=fill, element=element)
        arithmetic = self.resampling.arithmetic
        if arithmetic == "ffcv":
            # Only FFCV's crop decoders resize this way, so FFCV has been imported.
            ctypes_resize = sys.modules["ffcv.libffcv"].ctypes_resize
            resizer = np.uintp(ctypes.cast(ctypes_resize, ctypes.c_void_p).value or 0)
            return resample.resample_with_ffcv(resizer=resizer)
        if arithmetic == "float":
            return resample_in_floats(filter=filter, fill=fill, element=element)
        return resample.resample(
            filter=filter,
            weights=Weights.INT16 if arithmetic == "torch" else Weights.PILLOW,
            may_go_vertical_first=arithmetic == "pillow" and _pillow_may_go_vertical_first(),
            fill=fill,
        )


@cache
def _pillow_may_go_vertical_first() -> bool:
    """Whether the installed Pillow may resize vertically first, as tested on a noise image."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 16), np.uint8))
    across_first = image.resize((15, 64)).resize((15, 8))
    return image.resize((15, 8)).tobytes() != across_first.tobytes()
