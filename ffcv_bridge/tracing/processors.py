"""The stand-in for a Hugging Face image processor, which takes images and returns a batch."""

import math
import time
from collections.abc import Sequence
from typing import Any

from ffcv_bridge.adapters import transformers
from ffcv_bridge.calling.describing import Described
from ffcv_bridge.errors import SampleError
from ffcv_bridge.ir.samples import result_allocator
from ffcv_bridge.ir.spec import InputSpec
from ffcv_bridge.tracing.log import current
from ffcv_bridge.tracing.nodes import Node, find_numpy_dtype
from ffcv_bridge.tracing.stand_ins import CHANGED_SETTINGS, OTHER_DATA, StandIn, describe_value
from ffcv_bridge.tracing.values import find_spec, start_node


class ProcessorStandIn(StandIn):
    returns_image = False

    def call(self, transform: Any, /, *args: Any, **kw: Any) -> Any:
        call = transformers.read_call(self.original, args, kw)
        images = call[0] if call else args[:1]
        specs = [None if transformers.is_ambiguous(it) else find_spec(it) for it in images]
        if call is None:
            reason = "it is called with other arguments than images and return_tensors"
        elif not (specs and all(specs)):
            reason = OTHER_DATA
        elif transform is not self._copy or self._settings.have_changed():
            reason = CHANGED_SETTINGS
        else:
            values = self._compute(images, specs, call[1])
            if values is None:
                return self._library(transform, *args, **kw)
            return transformers.make_result(values)
        if current.log:
            current.log.add(self._make_row(describe_value(images[0] if images else None), reason))
        return self._library(transform, *args, **kw)

    def _compute(self, images: Sequence[Any], specs: Sequence[Any], tensor_type: Any) -> Any:
        """Return the `pixel_values`, or None if the library should make them or raise its error."""
        log, start = current.log, time.perf_counter()
        runs = [self._find_run(0, (spec,), False) for spec in specs]
        if log:
            for run in runs:
                log.add(run.rows[0])
        if not all(run.fragments for run in runs):
            return None
        try:
            nodes = [
                start_node(image, spec).then(run.fragments[0])
                for image, spec, run in zip(images, specs, runs, strict=True)
            ]
            if tensor_type is not None:
                values = _stack(nodes, as_array=tensor_type == "np")
            elif self.original.backend == "pil":
                values = [_stack([node], as_array=True)[0] for node in nodes]
            else:
                values = [node.evaluate() for node in nodes]
        except SampleError:
            return None
        if log and log.is_timing:
            log.seconds[self.number] += time.perf_counter() - start
        return values

    def _read(self, caller: StandIn, given: InputSpec, is_first: bool) -> Described:
        pixel_values = transformers.PixelValues(self.original)
        return Described(pixel_values, given, *pixel_values.read(given))


def _stack(nodes: Sequence[Node], as_array: bool) -> Any:
    """Return the images as one NCHW tensor or array, or None if their shapes differ."""
    shape, dtype = memory = nodes[0].describe_memory()
    if any(each.describe_memory() != memory for each in nodes[1:]):
        return None
    allocate = result_allocator.get()
    batch, address = allocate((len(nodes), *shape), find_numpy_dtype(dtype) if as_array else dtype)
    for number, node in enumerate(nodes):
        node.write(address + number * math.prod(shape) * dtype.itemsize)
    return batch
