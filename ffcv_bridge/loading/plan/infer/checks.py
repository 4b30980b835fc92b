"""Checks for mistakes that probing shows: mismatched scales, unseeded draws, blended masks."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import numpy as np
import torch

from ffcv_bridge.adapters.calling.calls import Chain
from ffcv_bridge.adapters.calling.contents import walk
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.samples import find_kind, to_array, to_tensor
from ffcv_bridge.loading.plan.comparing import are_close
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.trees import copy_pixels

_SURELY_UINT8 = 8  # Pixels and statistics on a 0..1 scale stay far below this.
_MISMATCHES = {
    "statistics": (
        "its mean and std are for values in 0..255, but its images hold 0..1. "
        "Divide mean and std by 255"
    ),
    "images": (
        "its mean and std are for values in 0..1, but its images hold 0..255. "
        "Multiply mean and std by 255, or scale the images, as ToTensor does"
    ),
    "unit": "it takes floats in 0..1, but its images hold 0..255. Hand it uint8, or scale them",
}
_UNSEEDED = (
    "it gave different results for the same sample and seed, so `seed` and resuming will not "
    "reproduce them. It keeps state, or draws from a generator that we cannot seed, such as one "
    "that it makes in each call. Draw from a global generator, or from one that it holds"
)


class ScaleCheck(ExitStack):
    """Records the peak input of a transform's normalising modules, even inside the user's code."""

    def __init__(self, transform: object) -> None:
        super().__init__()
        self._peaks: dict[int, tuple[object, float]] = {}
        self._thread = threading.get_ident()
        for part in walk(transform):
            if issubclass(type(part), torch.nn.Module) and find_adapter(part).read_statistics(part):
                self.callback(part.register_forward_pre_hook(self._note_inputs).remove)

    def note(self, receiver: object, sample: object) -> None:
        is_ours = find_kind(sample) in ("numpy", "tensor") and threading.get_ident() == self._thread
        if is_ours and (peak := _find_peak(sample, receiver)) is not None:
            earlier = self._peaks.get(id(receiver), (None, 0))[1]
            self._peaks[id(receiver)] = receiver, max(peak, earlier)

    def warn(self, context: Context, entry: Entry) -> None:
        for receiver, peak in self._peaks.values():
            mismatch = _find_mismatch(receiver, peak)
            if mismatch is not None:
                context.warn_once(entry, f"the scales do not match: {_MISMATCHES[mismatch]}")

    def _note_inputs(self, module: object, inputs: tuple[object, ...]) -> None:
        if inputs:
            self.note(module, inputs[0])


def _find_peak(sample: object, receiver: object) -> float | None:
    """Return the largest magnitude, or None if the receiver rejects the sample or has no scale."""
    adapter = find_adapter(receiver)
    if not (adapter.wants_unit_range or adapter.read_statistics(receiver)):
        return None
    tensor = to_tensor(sample)
    is_refused = isinstance(sample, torch.Tensor) and not tensor.is_floating_point()
    if is_refused or tensor.is_meta or not tensor.numel():
        return None
    return tensor.detach().float().abs().max().item()


def _find_mismatch(receiver: object, peak: float) -> str | None:
    statistics = find_adapter(receiver).read_statistics(receiver)
    if statistics is None:
        return "unit" if peak > 4 * _SURELY_UINT8 else None
    try:
        mean, std = (torch.as_tensor(statistic).abs().max().item() for statistic in statistics)
    except (TypeError, ValueError, RuntimeError):
        return None
    if max(mean, std) > _SURELY_UINT8 and 0 < peak < 1.01:
        return "statistics"
    return "images" if 0 < mean <= 1 and std <= 1 and peak > 4 * _SURELY_UINT8 else None


def check_draws(context: Context, entry: Entry, chain: Chain, call: Callable[[], object]) -> None:
    """Run a seeded `call` of the user's code twice, and warn if results differ. Once per loader."""
    is_seeded = context.storage is not None
    if not is_seeded or entry.salt in context.repeated or chain.generators.is_library_code:
        return
    context.repeated.add(entry.salt)
    with chain.preserving_rng_state():
        chain.generators.adopt_new()
        first = copy_pixels(call())  # The code may reuse the memory of its result.
        is_repeatable = are_close(first, call())
    if not is_repeatable:
        context.warn_once(entry, _UNSEEDED)


def check_mask_classes(entry: Entry, samples: Iterable[object], results: list[object]) -> None:
    """Refuse a step that blends a mask's classes. After its `Joint`, a mask passes for an image."""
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
