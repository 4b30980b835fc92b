"""Checks our reading of a transform against the installed library, which may be of any release.

Both sides work on a made-up image with loaded dice, so that they draw the same parameters.
"""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters import descriptions as d
from ffcv_bridge.adapters.base import Declined, name_transform
from ffcv_bridge.adapters.calls import Call, CallFailed, Chain
from ffcv_bridge.adapters.dice import loading_dice
from ffcv_bridge.adapters.joint import OnMask
from ffcv_bridge.adapters.reading import find_choice, list_parts, read_transform
from ffcv_bridge.adapters.registry import ADAPTERS, find_adapter
from ffcv_bridge.adapters.samples import Conversion, name_dtype, to_tensor
from ffcv_bridge.errors import PipelineError, describe_exception
from ffcv_bridge.plan.forms import Form
from ffcv_bridge.plan.infer.draft import Context
from ffcv_bridge.plan.infer.trials import Trials
from ffcv_bridge.plan.lower.programs.builder import ProgramBuilder
from ffcv_bridge.plan.lower.programs.flow import list_effects

_DRAWING_MODULES = [name for adapter in ADAPTERS for name in adapter.drawing_modules]
_SMALL, _LARGE = (61, 82), (293, 370)  # A resize is mostly used to shrink.
# This looks for changes of meaning; the tests hold kernels to less. A few values may be far off,
# as where a position lies just between two pixels.
_LEVELS, _STRAYS = 1.5, 0.03


class Disagreement(Declined):
    def __init__(self, part: Any, cause: str) -> None:
        super().__init__(f"the installed {name_transform(part)} differs from our kernel: {cause}")
        self.part = part


@dataclass(frozen=True)
class Duel:
    """A transform and its reading, for samples of `form`. Images are HWC, in and out."""

    transform: Any
    form: Form

    @property
    def reading(self) -> d.Reading:
        return read_transform(self.transform, self.form.given)

    def _make_call(self, quantile: float | None = None) -> Call:
        form, adapter = self.form, find_adapter(self.transform)
        transform = adapter.isolate(self.transform)
        if quantile is not None:
            adapter.load_dice(transform, quantile)
        conversion = Conversion(form.kind, "hwc", None, form.tensor_class)
        return Call(OnMask(transform) if form.is_mask else transform, conversion)

    def ask_library(self, image: np.ndarray, quantile: float) -> torch.Tensor:
        """Raises `CallFailed`."""
        chain = Chain([self._make_call(quantile)])
        with chain.leaving_no_trace(), loading_dice(quantile, _DRAWING_MODULES):
            result = chain.apply(image.copy(), None)
        if isinstance(result, torch.Tensor):
            return result.as_subclass(torch.Tensor).movedim(0, -1)
        return to_tensor(result)

    def build(self) -> Any:
        """Return the task that stands in for the transform. Raises `Declined`."""
        given = replace(self.form, kind="numpy", layout="hwc", shape=(0, 0, self.form.channels))
        builder = ProgramBuilder.start_from("", given)
        builder.add(self.reading, "", 0, self._make_call())
        home = replace(given.home, channels_last=True)
        return builder.finish(replace(given, kind="tensor", home=home))

    @staticmethod
    def ask_kernels(trials: Trials, task: Any, image: np.ndarray, quantile: float) -> torch.Tensor:
        """Raises `PipelineError`."""
        return trials.run_once(replace(task, quantile=quantile), image).movedim(0, -1)


def check_reading(context: Context, transform: Any, form: Form) -> None:
    """Raise `Declined` unless kernels do as the transform and each of its members do."""
    if not form.fits_kernels:  # It is compiled only if it can go on with a table of this type.
        if d.is_pointwise(Duel(transform, form).reading):
            return
        form = replace(form, dtype=torch.float32 if form.kind == "tensor" else np.dtype("f"))
    for part in list_parts(transform):
        duel = Duel(part, form)
        key = type(part), pickle.dumps(duel.reading), form.given, form.dtype, form.channels
        if key not in context.disagreements:
            context.disagreements[key] = _find_disagreement(context.trials, duel)
        if (cause := context.disagreements[key]) is not None:
            raise Disagreement(part, cause)


def _find_disagreement(trials: Trials, duel: Duel) -> str | None:
    form, reading = duel.form, duel.reading
    if d.is_pointwise(reading) and not ProgramBuilder.start_from("", form).can_add(reading):
        return None  # It only ever joins a table, which the library itself makes.
    task, leaves = duel.build(), list(list_effects(reading))
    sizes: list[Any] = [_LARGE if any(isinstance(leaf, d.Resize) for leaf in leaves) else _SMALL]
    sizes.append(form.size)
    for quantile in _list_quantiles(duel.transform, reading):
        for size in sizes:
            image = _make_probe(*size, form.channels, name_dtype(form.dtype))
            try:
                expected: Any = duel.ask_library(image, quantile)
                break
            except CallFailed as failed:
                expected = describe_exception(failed.__cause__ or failed)
        try:
            actual = duel.ask_kernels(trials, task, image, quantile)
        except PipelineError:
            if not isinstance(expected, str):
                return "it takes an image that the kernel refuses"
        else:
            if cause := _compare(actual, expected, steps=min(len(leaves), 4)):
                return cause
    return None


def _list_quantiles(transform: Any, reading: d.Reading) -> Iterator[float]:
    """One that passes any likely gate, and one for each option that is not checked on its own."""
    count = 3
    if reading and isinstance(reading[0], d.Choice) and find_choice(transform) is None:
        count = max(count, len(reading[0].options))
    yield 0.00937
    if not d.is_pointwise(reading):
        yield from ((number + 0.38197) / count for number in range(count))


def _compare(actual: torch.Tensor, expected: torch.Tensor | str, steps: int) -> str | None:
    if isinstance(expected, str):
        return f"it raises {expected}"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return "its result has another size or type"
    tolerance = _LEVELS * steps / (255 if expected.is_floating_point() else 1)
    is_close = torch.isclose(actual.float(), expected.float(), 0, tolerance, equal_nan=True)
    return None if is_close.float().mean() >= 1 - _STRAYS else "its pixels are not the same"


@lru_cache(maxsize=4)
def _make_probe(height: int, width: int, channels: int, dtype: str) -> np.ndarray:
    """Slopes and some noise, short of black and white, and unlike in each channel."""
    y, x, channel = np.ogrid[:height, :width, :channels]
    slopes = np.sin(
        (x / width * (3 + channel) + y / height * (5 - 2 * channel) + channel), dtype="f"
    )
    noise = np.random.default_rng(0).integers(0, 60, (height, width, channels), np.uint8)
    levels = (100 + 80 * slopes).astype(np.uint8) + noise
    return levels if dtype == "uint8" else (levels / 255).astype(np.float32)
