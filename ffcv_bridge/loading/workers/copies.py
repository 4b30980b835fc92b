"""Copies a transform, so that it can be probed, without copying its large arrays."""

import contextlib
import copy
import inspect
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.calling.calls import copy_twisters
from ffcv_bridge.adapters.calling.contents import (
    LARGE_BYTES,
    has_trainer,
    resizes_arrays,
    stays_in_main_process,
    walk,
)
from ffcv_bridge.loading.workers import arrays


def copy_for_probing(transform: object, store: arrays.ArrayStore) -> object:
    """Return a deep copy with copy-on-write arrays, or `transform` if it cannot be copied."""
    if inspect.isfunction(transform):  # `deepcopy` returns functions unchanged.
        return transform
    contents = list(walk(transform))
    memo = {id(value): value for value in contents if stays_in_main_process(value)}
    memo |= copy_twisters(contents)
    located = []
    for array in () if resizes_arrays(contents) else contents:
        if (span := _find_large_span(array)) is not None:
            with contextlib.suppress(OSError, TypeError):  # It is then copied in full.
                if region := store.locate(span, array.nbytes):
                    located.append((array, span, region._replace(shares_writes=False)))
    with contextlib.suppress(Exception):
        memories = arrays.map_regions([region for _, _, region in located])
        for (array, span, _), memory in zip(located, memories, strict=True):
            memo[id(array)] = _view_like(array, span, memory)
        result = copy.deepcopy(transform, memo)
        for module in filter(has_trainer, contents):
            vars(memo.get(id(module), module))["_trainer"] = module._trainer
        return result
    return transform


def _find_large_span(value: Any) -> arrays.Span | None:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        is_plain = value.layout == torch.strided and not (value.is_quantized or vars(value))
        if is_plain and value.is_cpu and value.nbytes >= LARGE_BYTES:
            return arrays.Span.of_storage(value.untyped_storage())
    elif arrays.has_flat_memory(value) and value.nbytes >= LARGE_BYTES:
        return arrays.Span.of_array(value)
    return None


def _view_like(value: np.ndarray | torch.Tensor, span: arrays.Span, memory: np.ndarray) -> object:
    if not isinstance(value, torch.Tensor):
        return arrays.view_as_array(memory, *arrays.describe_array(value, span))
    layout = value.storage_offset(), value.shape, value.stride()
    tensor = torch.empty(0, dtype=value.dtype).set_(arrays.view_as_storage(memory), *layout)
    is_parameter = isinstance(value, torch.nn.Parameter)
    return torch.nn.Parameter(tensor, value.requires_grad) if is_parameter else tensor
