"""The parity check, which compares kernels with the installed release of a transform's library.

Both sides transform synthetic probe images with every draw fixed to the same quantile, so that they
use the same parameters. docs/compiled.md states the tolerances.
"""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE, Declined, name_transform
from ffcv_bridge.adapters.registry import ADAPTERS, find_adapter
from ffcv_bridge.calling.calls import Call, CallFailed, Chain, isolate
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.calling.describing import find_choice, list_parts, read_transform
from ffcv_bridge.calling.fixed_quantile import fixing_quantile
from ffcv_bridge.calling.joint import OnMask
from ffcv_bridge.codegen.builder import ProgramBuilder
from ffcv_bridge.codegen.flow import list_effects
from ffcv_bridge.errors import PipelineError, describe_exception
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.samples import name_dtype, to_tensor
from ffcv_bridge.ir.spec import SampleSpec
from ffcv_bridge.plan.infer.conversions import Context
from ffcv_bridge.plan.probing import Prober

_DRAWING_MODULES = [name for adapter in ADAPTERS for name in adapter.drawing_modules]
_SMALL, _LARGE = (61, 82), (293, 370)  # Probe sizes. A resize starts with the large one.
# The later probes of a transform that resizes or pads, as multiples of its first output's height
# and width: a smaller one, one that is taller but narrower, and a larger one.
_SIZE_FACTORS = (0.57, 0.71), (1.37, 0.63), (1.31, 1.43)
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 2048
_FLOAT_TOLERANCE = 0.1 / 255
_OUTLIER_SHARE = 0.03


class Disagreement(Declined):
    def __init__(self, part: Any, cause: str) -> None:
        super().__init__(f"the installed {name_transform(part)} differs from our kernel: {cause}")
        self.part = part


@dataclass(frozen=True)
class _Tolerance:
    """The largest difference allowed, and the share of values that may exceed it."""

    for_uint8: float
    for_floats: float
    outlier_share: float = 0.0


@dataclass(frozen=True)
class Duel:
    """A transform and its reading, for samples of `spec`. Images are HWC, in and out."""

    transform: Any
    spec: SampleSpec

    @property
    def reading(self) -> d.Reading:
        return read_transform(self.transform, self.spec.given)

    def _make_call(self, quantile: float | None = None) -> Call:
        spec, adapter = self.spec, find_adapter(self.transform)
        transform = isolate(self.transform)
        if quantile is not None:
            try:
                adapter.load_dice(transform, quantile)
            except UNEXPECTED_RELEASE as error:
                raise Declined(f"the installed release cannot be checked ({error})") from None
        conversion = Conversion(spec.kind, "hwc", None, spec.tensor_class)
        return Call(OnMask(transform) if spec.is_mask else transform, conversion)

    def ask_library(self, image: np.ndarray, quantile: float) -> torch.Tensor:
        """Raises `CallFailed`."""
        chain = Chain([self._make_call(quantile)])
        with chain.leaving_no_trace(), fixing_quantile(quantile, _DRAWING_MODULES):
            result = chain.apply(image.copy(), None)
        if isinstance(result, torch.Tensor):
            return result.as_subclass(torch.Tensor).movedim(0, -1)
        return to_tensor(result)

    def build(self) -> Any:
        """Return the task that stands in for the transform. Raises `Declined`."""
        given = replace(self.spec, kind="numpy", layout="hwc", shape=(0, 0, self.spec.channels))
        builder = ProgramBuilder.start_from("", given)
        builder.add(self.reading, "", 0, self._make_call())
        output = replace(given.output, channels_last=True)
        return builder.finish(replace(given, kind="tensor", output=output))

    @staticmethod
    def ask_kernels(prober: Prober, task: Any, image: np.ndarray, quantile: float) -> torch.Tensor:
        """Raises `PipelineError`."""
        return prober.run_once(replace(task, quantile=quantile), image).movedim(0, -1)


def check_reading(context: Context, transform: Any, spec: SampleSpec) -> None:
    """Raise `Declined` unless kernels do as the transform and each of its members do."""
    if not spec.fits_kernels:  # It is compiled only if it can go on with a table of this type.
        if d.is_table(Duel(transform, spec).reading):
            return
        spec = replace(spec, dtype=torch.float32 if spec.kind == "tensor" else np.dtype("f"))
    for part in list_parts(transform):
        duel = Duel(part, spec)
        key = type(part), pickle.dumps(duel.reading), spec.given, spec.dtype, spec.channels
        if key not in context.disagreements:
            context.disagreements[key] = _find_disagreement(context.prober, duel)
        if (cause := context.disagreements[key]) is not None:
            raise Disagreement(part, cause)


def _find_disagreement(prober: Prober, duel: Duel) -> str | None:
    spec, reading = duel.spec, duel.reading
    if d.is_table(reading) and not ProgramBuilder.start_from("", spec).can_add(reading):
        return None  # It only ever joins a table, which the library itself makes.
    task, leaves = duel.build(), list(list_effects(reading))
    resizes = any(isinstance(leaf, d.Resize) for leaf in leaves)
    pads = any(isinstance(leaf, d.Crop) and leaf.border for leaf in leaves)
    # The members of a composition have been checked already. Only its draws are left to check.
    is_composition = any(part is not duel.transform for part in list_parts(duel.transform))
    tolerance = _find_tolerance(reading, is_composition)
    probes = [_make_smooth_probe if is_composition else _make_varied_probe]
    # Autocontrast does nothing to an image that already has black and white.
    if not is_composition and d.AutoContrast() in leaves:
        probes.append(_make_smooth_probe)

    sizes = [_LARGE if resizes else _SMALL]
    for number, quantile in enumerate(_list_quantiles(duel.transform, reading)):
        for make_probe in probes:
            image, expected = _run_library(duel, make_probe, sizes[number % len(sizes)], quantile)
            try:
                actual = duel.ask_kernels(prober, task, image, quantile)
            except PipelineError:
                if isinstance(expected, str):
                    continue
                return "it takes an image that the kernel refuses"
            if cause := _compare(actual, expected, tolerance):
                return cause
            if (resizes or pads) and not is_composition and len(sizes) == 1:
                sizes += [_scale_size(actual.shape[:2], each) for each in _SIZE_FACTORS]
    return None


def _run_library(
    duel: Duel, make_probe: Callable[..., np.ndarray], size: tuple[int, ...], quantile: float
) -> tuple[np.ndarray, torch.Tensor | str]:
    """Return the probe, and the library's result or a description of its error.

    If the library refuses that size, as a large crop does, the size of a real sample is tried.
    """
    spec = duel.spec
    for each in (size, spec.size):
        image = make_probe(*each, spec.channels)
        if name_dtype(spec.dtype) != "uint8":
            image = image / np.float32(255)
        try:
            return image, duel.ask_library(image, quantile)
        except CallFailed as failed:
            error = describe_exception(failed.__cause__ or failed)
    return image, error


def _scale_size(size: Sequence[int], factors: Sequence[float]) -> tuple[int, int]:
    height, width = (
        min(max(round(side * factor), _SHORTEST_SIDE), _LONGEST_SIDE)
        for side, factor in zip(size, factors, strict=True)
    )
    return height, width


def _list_quantiles(transform: Any, reading: d.Reading) -> Iterator[float]:
    """One that passes any likely gate, and one for each option that is not checked on its own."""
    count = 3
    if reading and isinstance(reading[0], d.Choice) and find_choice(transform) is None:
        count = max(count, len(reading[0].options))
    yield 0.00937
    if not d.is_table(reading):
        yield from ((number + 0.38197) / count for number in range(count))


def _find_tolerance(reading: d.Reading, is_composition: bool) -> _Tolerance:
    leaves = list(list_effects(reading))
    is_exact = all(map(_is_exact, leaves))
    if is_composition or (not is_exact and _count_value_steps(reading) > 1):
        # A later step can amplify the rounding of an earlier one. Solarize does so without bound.
        most = 1.5 * min(len(leaves), 4)
        return _Tolerance(most, most / 255, _OUTLIER_SHARE)
    # A position halfway between two pixels may round to either of them.
    has_ties = any(
        isinstance(leaf, d.Warp) and (leaf.filter, leaf.rounding) == ("nearest", "opencv")
        for leaf in leaves
    )
    return _Tolerance(0 if is_exact else 1, _FLOAT_TOLERANCE, _OUTLIER_SHARE if has_ties else 0)


def _copies_pixels(leaf: d.Description) -> bool:
    match leaf:
        case d.Warp(filter=filter) | d.Resize(resampling=d.Resampling(filter)):
            return filter.endswith("nearest")
    return isinstance(leaf, d.Crop | d.RandomWindow | d.Flip | d.Paint)


def _is_exact(leaf: d.Description) -> bool:
    """Whether it needs no floating-point arithmetic on uint8 values, so has one right result."""
    if isinstance(leaf, d.Resize) and leaf.resampling.arithmetic == "pillow":
        return True
    return _copies_pixels(leaf) or isinstance(leaf, d.Solarize | d.Posterize | d.Equalize)


def _count_value_steps(reading: d.Reading) -> int:
    """The largest number of steps that compute new values for any one sample."""
    total = 0
    for each in reading:
        match each:
            case d.Choice(options, _, count, with_replacement):
                counts = sorted(map(_count_value_steps, options), reverse=True)
                total += sum(counts[:1] * count if with_replacement else counts[:count])
            case d.When(_, then, otherwise):
                total += max(_count_value_steps(then), _count_value_steps(otherwise))
            case _:
                total += not _copies_pixels(each)
    return total


def _compare(
    actual: torch.Tensor, expected: torch.Tensor | str, tolerance: _Tolerance
) -> str | None:
    if isinstance(expected, str):
        return f"it raises {expected}"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return "its result has another size or type"
    if actual.equal(expected):
        return None
    most = tolerance.for_floats if expected.is_floating_point() else tolerance.for_uint8
    is_close = torch.isclose(actual.float(), expected.float(), 1e-6, most, equal_nan=True)
    outliers = is_close.numel() - int(is_close.count_nonzero())
    is_within = outliers <= tolerance.outlier_share * is_close.numel()
    return None if is_within else "its pixels are not the same"


@lru_cache(maxsize=4)
def _make_smooth_probe(height: int, width: int, channels: int) -> np.ndarray:
    """A uint8 image of gradients and noise, different in each channel, with no black or white."""
    y, x, channel = np.ogrid[:height, :width, :channels]
    slopes = np.sin(
        (x / width * (3 + channel) + y / height * (5 - 2 * channel) + channel), dtype="f"
    )
    noise = np.random.default_rng(0).integers(0, 60, (height, width, channels), np.uint8)
    return (100 + 80 * slopes).astype(np.uint8) + noise


def _make_varied_probe(height: int, width: int, channels: int) -> np.ndarray:
    """A uint8 image of small patches that reach the special cases of colour and resampling code."""
    tile = _make_patches(channels)
    repeats = math.ceil(height / tile.shape[0]), math.ceil(width / tile.shape[1]), 1
    return np.ascontiguousarray(np.tile(tile, repeats)[:height, :width])


@lru_cache(maxsize=4)
def _make_patches(channels: int) -> np.ndarray:
    """Patches of 5 x 7 pixels. Every row and every column of patches has each kind of content."""
    random = np.random.default_rng(0)
    noise = random.integers(0, 256, (*_SMALL, channels), np.uint8)
    rows, columns = np.arange(_SMALL[0])[:, None] // 5, np.arange(_SMALL[1]) // 7
    colours = noise[rows, columns]  # One for each patch.
    white, smooth = np.uint8(255), _make_smooth_probe(*_SMALL, channels)
    kinds = [
        noise,
        noise[..., :1],  # Greys.
        (noise[..., :1] > 127) * white,  # Black and white pixels, with hard edges between them.
        smooth,
        (colours > 127) * white,  # Flat primary colours, black and white.
        np.where(noise == noise.min(axis=2, keepdims=True), 0, noise),  # Saturated colours.
        colours,  # Flat regions, as in a mask.
        smooth,
        noise // 32 + (colours[..., :1] > 127) * np.uint8(248),  # Nearly black, and nearly white.
        colours[..., :1],  # Flat greys.
        smooth,
    ]
    return np.choose(((3 * rows + columns) % len(kinds))[..., None], kinds).astype(np.uint8)
