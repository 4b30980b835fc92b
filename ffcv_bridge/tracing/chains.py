"""Chains of calls through which a lazy image flows, from the stored JPEG to the batch."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.calling.calls import Call, CallFailed, Chain, Keys, Postponed
from ffcv_bridge.calling.conversion import Conversion, apply_header
from ffcv_bridge.codegen.executable import Source
from ffcv_bridge.errors import Damaged
from ffcv_bridge.kernels.vm.machine import load_interpreter
from ffcv_bridge.tracing.kernel_calls import KernelCall, Kernels
from ffcv_bridge.tracing.lazy_image import LazyImage, defer, find_node, make_lazy, materialize
from ffcv_bridge.tracing.log import Log, logging_to
from ffcv_bridge.tracing.nodes import PIL_SPECS, UINT8_PIXELS, Node
from ffcv_bridge.tracing.tracer import Tracer
from ffcv_bridge.trees import WithHeader, copy_sample, list_leaves, map_leaves


@dataclass(frozen=True)
class TracedCall(Call):
    differences: dict[Any, str | None] = field(default_factory=dict)  # Of the parity check.


def preload() -> None:
    """The fork server calls this, so that all workers share the memory that Numba takes."""
    load_interpreter()


class TracedChain(Chain):
    """A chain in which some calls are a `TracedCall`, or `Kernels`."""

    def __init__(self, calls: Sequence[Call], device: torch.device | None = None) -> None:
        super().__init__(calls, device)
        self.tracers = {
            position: Tracer(call.transform, call.differences)
            for position, call in enumerate(calls)
            if isinstance(call, TracedCall)
        }
        self.has_traced_code = bool(self.tracers)
        self._kernels = {
            position: KernelCall(it)
            for position, call in enumerate(calls)
            if isinstance(it := call.transform, Kernels)
        }
        self.logs: dict[int, Log] = {}  # By position. Calls without one are not logged.

    def process(self, sample: Any, keys: Keys, store: Callable[[Any], Any]) -> Any:
        return self._store(self.apply(copy_sample(sample), keys), store)

    def _store(self, result: Any, store: Callable[[Any], Any]) -> Any:
        def unwrap(leaf: Any) -> Any:
            is_pending = type(leaf) is LazyImage and leaf._lazy_real is None and not leaf.info
            return find_node(leaf) if is_pending else materialize(leaf)

        try:
            return store(map_leaves(unwrap, result))
        except Exception as error:
            raise CallFailed(len(self._links) - 1) from error

    def _call(self, position: int, sample: Any, key: int | None) -> Any:
        call, adapter, _ = self._links[position]
        if kernels := self._kernels.get(position):
            assert key is not None
            is_last = position == len(self._links) - 1
            return kernels.defer(sample, key) if is_last else kernels.apply(sample, key)
        if position not in self.tracers:
            for leaf in list_leaves(sample) if self.tracers else ():
                materialize(leaf)
            return adapter.call(call.transform, call.conversion(sample))
        sample = _convert(call.conversion, sample)
        if position not in self.logs:
            return adapter.call(self.tracers[position], sample)
        with logging_to(self.logs[position]):
            return adapter.call(self.tracers[position], sample)


class StoredChain(TracedChain):
    """A sample is the `memory`, `size`, `jpeg_size` and `verifies` of a `Source`.

    The result for a damaged JPEG is a `Damaged`.
    """

    def process(self, sample: Any, keys: Keys, store: Callable[[Any], Any]) -> Any:
        memory, size, jpeg_size, verifies = sample
        source = Source(memory.copy(), size, UINT8_PIXELS[3], jpeg_size, verifies)
        root = Node.start(source, PIL_SPECS[3])
        try:
            result = self.apply(make_lazy(root), keys)
        except CallFailed as failure:
            return _blame(root, source, failure)
        if type(result) is Node and result.starts_from_jpeg():  # It then holds little memory.
            return Postponed(partial(self._finish, root, source, result))
        return self._finish(root, source, result, store)

    def _finish(self, root: Node, source: Source, result: Any, store: Callable[[Any], Any]) -> Any:
        try:
            stored = self._store(result, store)
        except CallFailed as failure:
            return _blame(root, source, failure)
        return find_damage(root, source, has_failed=False) or stored


def find_damage(root: Node, source: Source, has_failed: bool) -> Damaged | None:
    """The code may have caught the error, not used the pixels, or failed on a wrong size."""
    if source.damage is None and (source.verifies or has_failed):
        with contextlib.suppress(Damaged):
            root.keep()
    return None if source.damage is None else Damaged(source.damage)


def _blame(root: Node, source: Source, failure: CallFailed) -> Damaged:
    """Return the damage that made a call fail. If the JPEG is sound, raise the failure."""
    if damage := find_damage(root, source, has_failed=True):
        return damage
    raise failure


def _convert(conversion: Conversion, sample: Any) -> Any:
    """Convert a sample that we own for a traced call, with no work on its pixels if possible."""
    if type(sample) is WithHeader:
        image, header = sample
        if "transparency" in header.info:  # Kernels would ignore it.
            return conversion(sample)
        return apply_header(_convert(conversion, image), header)
    is_plain = conversion.kind == "pil" and conversion.layout == "hwc" and not conversion.rescale
    is_pixels = is_plain and type(sample) is np.ndarray and sample.dtype == np.uint8 and sample.size
    if is_pixels and sample.shape[2:] == (conversion.channels,) and sample.shape[2] in PIL_SPECS:
        return make_lazy(Node.of_pixels(sample.copy() if sample.base is not None else sample))
    return defer(conversion(sample))
