"""What is known of a frame's lazy view at one point of a program, and how to render it."""

import ctypes
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from ffcv.libffcv import ctypes_resize
from PIL import Image

from ffcv_bridge.adapters.base import Declined
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.kernels.geometry import render, resample
from ffcv_bridge.kernels.geometry.resample_floats import resample_in_floats
from ffcv_bridge.kernels.geometry.taps import Filter, Weights
from ffcv_bridge.kernels.jpeg import decode
from ffcv_bridge.kernels.jpeg._jpeg import DECODE
from ffcv_bridge.kernels.vm.jit import Instruction
from ffcv_bridge.kernels.vm.lanes import PIXEL_LANES
from ffcv_bridge.kernels.vm.viewport import Edge


@dataclass(frozen=True)
class View:
    """Crops, flips, one resize and one border pile up here, and are then rendered in one go."""

    channels: int
    element: Any = np.uint8  # Or float32.
    is_decoded: bool = True
    fast: bool = False  # Whether to decode with FFCV's inexact DCT.
    is_fresh: bool = True  # It is just its source.
    resampling: d.Resampling | None = None
    border: d.Border | None = None
    size: tuple[int, int] | None = None  # If it is the same for all samples.

    def spread(self, values: tuple[float, ...]) -> np.ndarray:
        """Return one of the values for each channel."""
        if len(values) not in (1, self.channels):
            raise Declined(f"it has {len(values)} values for {self.channels} channels")
        return np.resize(np.array(values, np.float64), self.channels)

    def make_pixel(self, fill: tuple[float, ...]) -> np.ndarray:
        """Return the colour, with room to load a vector from it."""
        return np.pad(self.spread(fill), (0, PIXEL_LANES)).astype(self.element)

    def render(self) -> tuple[list[Instruction], "View"]:
        """Return the instructions that make it fresh and decoded, and the view after them."""
        if self.is_fresh and self.is_decoded:
            return [], self
        border = self.border or d.Border()
        filter = Filter[self.resampling.filter.upper()] if self.resampling else Filter.NONE
        if border.mode != "constant":
            filter = Filter.ANY
            drawing = render.fold_viewport(edge=Edge[border.mode.upper()], element=self.element)
        else:
            drawing = self._draw(filter, self.make_pixel(border.fill))
        after = replace(self, is_decoded=True, is_fresh=True, resampling=None, border=None)
        if self.is_decoded:
            return [drawing], after
        if self.resampling and self.resampling.arithmetic == "ffcv":
            filter = Filter.ANY
        return [
            decode.decode_viewport(decoder=DECODE, fast=self.fast, filter=filter),
            drawing,
        ], after

    def _draw(self, filter: Filter, fill: np.ndarray) -> Instruction:
        if self.resampling is None:
            return render.place_viewport(fill=fill, element=self.element)
        arithmetic = self.resampling.arithmetic
        if arithmetic == "ffcv":
            resizer = ctypes.cast(ctypes_resize, ctypes.c_void_p).value
            return resample.resample_with_ffcv(resizer=resizer)
        if arithmetic == "float":
            return resample_in_floats(filter=filter, fill=fill, element=self.element)
        return resample.resample_viewport(
            filter=filter,
            weights=Weights.INT16 if arithmetic == "torch" else Weights.PILLOW,
            may_go_down_first=arithmetic == "pillow" and _pillow_may_go_down_first(),
            fill=fill,
        )


@cache
def _pillow_may_go_down_first() -> bool:
    """Ask the installed Pillow, by resizing noise that shrinks mostly in height."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 16), np.uint8))
    across_first = image.resize((15, 64)).resize((15, 8))
    return image.resize((15, 8)).tobytes() != across_first.tobytes()
