"""Programs that run inside a chain of calls, on one sample at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ffcv_bridge.codegen.builder import Part
from ffcv_bridge.codegen.executable import Source
from ffcv_bridge.codegen.inputs import lay_out
from ffcv_bridge.errors import SampleError
from ffcv_bridge.ir.samples import allocate_private
from ffcv_bridge.ir.spec import InputSpec, SampleSpec
from ffcv_bridge.kernels.lowering import PixelFormat
from ffcv_bridge.tracing.fallback import Fallback
from ffcv_bridge.tracing.lazy_image import LazyImage, find_node, materialize
from ffcv_bridge.tracing.nodes import UINT8_PIXELS, Node
from ffcv_bridge.tracing.programs import Fragment, find_root


@dataclass(frozen=True)
class Kernels:
    """Compiled steps in a chain, as the transform of a `Call` that takes the sample's key."""

    site: str  # Of the step before.
    given: SampleSpec
    pixels: PixelFormat
    parts: tuple[Part, ...]
    result: InputSpec
    fallback: bytes | None  # The steps of a `Fallback`, pickled.


class KernelCall:
    """Runs `Kernels`. Its methods raise `SampleError` if an image does not suit them."""

    def __init__(self, kernels: Kernels) -> None:
        pixels, result = kernels.pixels, kernels.result
        self._kernels, self._given = kernels, kernels.given.as_input()
        self._fragment = Fragment(kernels.parts, pixels, result)
        self._fallback = Fallback(kernels.fallback) if kernels.fallback else None
        self._is_tensor = result.kind == "tensor"
        self._dtype = self._fragment.dtype if self._is_tensor else np.dtype(result.dtype)
        layout: Any = "tensor" if self._is_tensor else "array"
        self._executable = find_root(pixels).extend(self._fragment).finish(layout)
        # The dtype and last axis of an array that needs no `lay_out`, which is slower than a flip.
        is_interleaved = kernels.given.layout == "hwc"
        self._usual = (np.dtype(pixels.element), (pixels.channels,)) if is_interleaved else None

    def defer(self, sample: Any, key: int) -> Any:
        """Return the result, if possible as a node, which can be written straight to the batch."""
        if self._is_lazy(sample):
            return find_node(sample).then(self._fragment, key)
        try:
            source = self._make_source(sample)
        except SampleError as misfit:
            return self._fall_back(sample, key, misfit)
        return Node.start(source, self._given).then(self._fragment, key)

    def apply(self, sample: Any, key: int) -> Any:
        """Return the result as a new array or tensor."""
        if self._is_lazy(sample):
            return self.defer(sample, key).evaluate()
        try:
            source = self._make_source(sample)
        except SampleError as misfit:
            return self._fall_back(sample, key, misfit)
        size, channels = self._fragment.find_size(source.size, key), self._kernels.result.channels
        shape = (channels, *size) if self._is_tensor else (*size, channels)
        result, address = allocate_private(shape, self._dtype)
        self._executable.run_one(source, address, key.to_bytes(8, "little"))
        return result

    def _fall_back(self, sample: Any, key: int, misfit: SampleError) -> Any:
        if self._fallback is None:
            raise misfit
        return self._fallback.apply(materialize(sample), key, misfit)

    def _is_lazy(self, sample: Any) -> bool:
        return type(sample) is LazyImage and self._kernels.pixels == UINT8_PIXELS[len(sample.mode)]

    def _make_source(self, sample: Any) -> Source:
        kernels = self._kernels
        is_usual = type(sample) is np.ndarray and (sample.dtype, sample.shape[2:]) == self._usual
        if not (is_usual and sample.size and sample.flags.c_contiguous):
            sample = lay_out(materialize(sample), kernels.site, kernels.given, kernels.pixels)
        return Source(sample, sample.shape[:2], kernels.pixels)
