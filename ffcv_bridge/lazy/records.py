"""The record function: takes one sample's values through a chain of calls, with lazy images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calling.calls import Call, Chain
from ffcv_bridge.adapters.calling.conversion import Conversion, apply_header
from ffcv_bridge.adapters.calling.joint import JointCall
from ffcv_bridge.compiler.ir.samples import Deferred, materialize
from ffcv_bridge.compiler.kernels.vm.machine import load_interpreter
from ffcv_bridge.lazy.array import LazyArray
from ffcv_bridge.lazy.hooks import install_hooks
from ffcv_bridge.lazy.hooks.albumentations import takes_lazy_arrays
from ffcv_bridge.lazy.image import make_lazy
from ffcv_bridge.lazy.kernel_calls import KernelCall, Kernels
from ffcv_bridge.lazy.log import Log
from ffcv_bridge.lazy.nodes import Node
from ffcv_bridge.lazy.scope import run_in_scope
from ffcv_bridge.lazy.tensor import Pixels, is_image_class, make_tensor
from ffcv_bridge.utils.trees import Jpeg, WithHeader, map_leaves


@dataclass(frozen=True)
class TracedCall(Call):
    """A call that gets lazy images, and in which hooks act."""


def preload() -> None:
    """The fork server calls this, so that all workers share the memory that Numba takes."""
    load_interpreter()


class Record(Chain):
    """A chain in which some calls are a `TracedCall`, or `Kernels`. Its results may be lazy."""

    def __init__(self, calls: Sequence[Call], device: torch.device | None = None) -> None:
        super().__init__(calls, device)
        self._kernels = {
            position: KernelCall(call.transform)
            for position, call in enumerate(calls)
            if isinstance(call.transform, Kernels)
        }
        self._is_traced = any(isinstance(call, TracedCall) for call in calls)
        self.logs: dict[int, Log] = {}  # By position. Calls without one are not logged.

    def _call(self, position: int, sample: Any, key: int | None) -> Any:
        call, adapter = self._links[position]
        if kernels := self._kernels.get(position):
            assert key is not None
            return kernels(_make_real(sample) if type(sample) is Node else sample, key)
        if not isinstance(call, TracedCall):
            sample = map_leaves(_make_real, sample) if self._is_traced else _make_real(sample)
            return adapter.call(call.transform, call.conversion(sample))
        install_hooks()
        if isinstance(call.transform, JointCall):
            convert = partial(open_lazily, takes_lazy_arrays(call.transform.__wrapped__))
            run = partial(call.transform, sample, convert)
        else:
            given = open_lazily(takes_lazy_arrays(call.transform), call.conversion, sample)
            run = partial(adapter.call, call.transform, given)
        return run_in_scope(run, True, self.logs.get(position), is_seeded=key is not None)


def _make_real(value: Any) -> Any:
    return value.evaluate() if isinstance(value, Deferred) else materialize(value)


def open_lazily(takes_arrays: bool, conversion: Conversion, sample: Any) -> Any:
    """Convert a sample that we own, with no work on its pixels if possible."""
    if type(sample) is WithHeader:
        image, header = sample
        if "transparency" in header.info:  # Kernels would ignore it.
            return conversion(sample)
        return apply_header(open_lazily(takes_arrays, conversion, image), header)
    if (node := _find_node(sample, conversion)) is None:
        return conversion(sample)
    is_plain = not (conversion.rescale or conversion.flattens or conversion.to_number)
    fits_pil = node.dtype is torch.uint8 and node.spec.channels in (1, 3)
    if is_plain and conversion.kind == "pil" and fits_pil:
        return make_lazy(node.as_kind("pil"))
    if is_plain and conversion.kind == "tensor" and is_image_class(conversion.tensor_class):
        return make_tensor(Pixels((node.as_kind("tensor"),)), conversion.tensor_class)
    if is_plain and conversion.kind == "numpy" and takes_arrays:
        return LazyArray(node.as_kind("numpy"))
    if type(sample) is np.ndarray:
        return conversion(sample)
    return conversion(node.evaluate() if node is sample else node.copy_pixels())


def _find_node(sample: Any, conversion: Conversion) -> Node | None:
    if type(sample) is Node:
        return sample
    if type(sample) is Jpeg:
        memory, (length, height, width) = sample
        return Node.of_jpeg(memory, length, (height, width))
    is_pixels = type(sample) is np.ndarray and sample.dtype == np.uint8 and sample.size
    if not (is_pixels and conversion.layout == "hwc" and conversion.channels in (1, 3)):
        return None
    return Node.of_pixels(sample.copy()) if sample.shape[2:] == (conversion.channels,) else None
