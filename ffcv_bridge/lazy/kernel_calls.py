"""Programs that run inside a chain of calls, on one sample at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ffcv_bridge.compiler.codegen.builder import ProgramPart
from ffcv_bridge.compiler.codegen.executable import SourceImage
from ffcv_bridge.compiler.codegen.inputs import lay_out
from ffcv_bridge.compiler.ir.samples import defer, materialize
from ffcv_bridge.compiler.ir.spec import InputSpec, SampleSpec
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.lazy.fallback import Fallback
from ffcv_bridge.lazy.nodes import Node
from ffcv_bridge.lazy.programs import Fragment
from ffcv_bridge.utils.errors import SampleError


@dataclass(frozen=True)
class Kernels:
    """Compiled steps in a chain, as the transform of a `Call` that takes the sample's key."""

    site: str  # Of the step before.
    given: SampleSpec
    pixels: PixelFormat
    parts: tuple[ProgramPart, ...]
    result: InputSpec
    fallback: bytes | None  # The steps of a `Fallback`, pickled.


class KernelCall:
    """Appends `Kernels` to a sample. Raises `SampleError` if the image does not suit them."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._given = kernels.given.as_input()
        self._fragment = Fragment(kernels.parts, self._given, kernels.result)
        self._fallback = Fallback(kernels.fallback) if kernels.fallback else None
        # The dtype and last axis of an array that needs no `lay_out`, which is slower than a flip.
        usual = np.dtype(kernels.pixels.element), (kernels.pixels.channels,)
        self._usual = usual if kernels.given.layout == "hwc" else None

    def __call__(self, sample: Any, key: int) -> Any:
        """Return a node, which may read the sample's memory, or else the library's result."""
        try:
            node = self._find_node(sample) or Node.start(self._make_source(sample), self._given)
        except SampleError as refusal:
            if self._fallback is None:
                raise
            return self._fallback.apply(materialize(sample), key, refusal)
        return node.then(self._fragment, key)

    def _find_node(self, sample: Any) -> Node | None:
        node = defer(sample)
        if type(node) is not Node or (node.spec.kind == "tensor") != (self._given.kind == "tensor"):
            return None
        pixels = self._kernels.pixels
        return node if (node.spec.channels, node.dtype) == (pixels.channels, pixels.dtype) else None

    def _make_source(self, sample: Any) -> SourceImage:
        kernels = self._kernels
        is_usual = type(sample) is np.ndarray and (sample.dtype, sample.shape[2:]) == self._usual
        if not (is_usual and sample.size and sample.flags.c_contiguous):
            sample = lay_out(materialize(sample), kernels.site, kernels.given, kernels.pixels)
        # Later calls may keep a lazy result, so it must not read memory that this code can change.
        return SourceImage(sample.copy("K"), sample.shape[:2], kernels.pixels)
