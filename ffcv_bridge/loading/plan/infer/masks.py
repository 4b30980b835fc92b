"""Refuses steps that blend a mask's classes. After its `Joint`, a mask is treated as an image."""

from collections.abc import Iterable

import numpy as np

from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.samples import find_kind, to_array
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.utils.errors import PipelineError


def check_mask_classes(entry: Entry, samples: Iterable[object], results: list[object]) -> None:
    transform = entry.transform
    if entry.after_role != "mask" or not find_adapter(transform).list_kinds(transform):
        return
    if not find_kind(results[0]) or getattr(results[0], "is_cpu", True) is False:
        return
    before = _list_values(samples)
    after = _list_values(results)
    are_classes = before.dtype.kind != "f"
    if are_classes and len(after) > len(before) + 1:  # One new value may be a fill.
        raise PipelineError(
            f"{entry.site} blends the classes of a mask.",
            remedy="Put it inside the Joint, or give it nearest interpolation. If the values are "
            "no classes, use .image for this field.",
        )


def _list_values(masks: Iterable[object]) -> np.ndarray:
    return np.unique(np.concatenate([to_array(mask).ravel() for mask in masks]))
