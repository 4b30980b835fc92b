"""The parity check, which compares kernels with the installed release of a transform's library.

Both sides transform synthetic probe images with every draw fixed to the same quantile, so that they
use the same parameters. docs/compiled.md states the tolerances.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE, name_transform
from ffcv_bridge.adapters.calling.calls import Call, CallFailed, Chain
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.calling.describing import Described
from ffcv_bridge.adapters.calling.fixed_quantile import (
    copy_with_fixed_quantile,
    fixing_quantile,
    list_code_modules,
)
from ffcv_bridge.adapters.calling.joint import OnMask
from ffcv_bridge.adapters.registry import ADAPTERS
from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.codegen.executable import Executable
from ffcv_bridge.compiler.codegen.probe_images import (
    LARGE,
    SMALL,
    make_smooth_probe,
    make_varied_probe,
)
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.samples import find_kind, to_hwc_tensor
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import TransformError, describe_exception
from ffcv_bridge.utils.hashing import hash_name
from ffcv_bridge.utils.undoing import Undo

# Sizes of the further probes for a transform that resizes or pads, as multiples of its first
# output's height and width: a smaller one, a taller but narrower one, and a larger one.
_SIZE_FACTORS = (0.57, 0.71), (1.37, 0.63), (1.31, 1.43)
_DRAWING_MODULES = [name for adapter in ADAPTERS for name in adapter.drawing_modules]
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 2048
_FLOAT_TOLERANCE = 0.1 / 255
_OUTLIER_SHARE = 0.03  # Of the values. So many may exceed the tolerance after ties or chains.
_USERS_QUANTILES = 20  # User code may branch at any value. This finds a `p` that is off by 0.05.

_MakeProbe = Callable[..., np.ndarray]  # Takes a height, a width and a number of channels.


class ParityError(d.Declined):
    def __init__(self, part: Described, cause: str) -> None:
        name = name_transform(part.transform)
        if part.is_registered:
            super().__init__(f"{name} differs from its registered equivalent: {cause}")
        else:
            super().__init__(f"the installed {name} differs from our kernel: {cause}")
        self.part = part


@dataclass(frozen=True)
class _Tolerance:
    """The largest difference allowed, and the share of values that may exceed it."""

    for_uint8: float
    for_floats: float
    outlier_share: float = 0.0


@dataclass(frozen=True)
class ParityCheck:
    """Runs a transform in its library and as kernels. Inputs and outputs are HWC."""

    described: Described

    @cached_property
    def has_users_code(self) -> bool:
        return any(part.is_registered for part in self.described.walk())

    @cached_property
    def builder(self) -> ProgramBuilder:
        """The lowered transform. Raises `Declined`."""
        given = self.described.given
        pixels = PixelFormat(given.channels, torch.float32 if given.is_float else torch.uint8)
        return ProgramBuilder.start(pixels).add(self.described.reading)

    @cached_property
    def executable(self) -> Executable:
        """The compiled transform. Raises `Declined`."""
        return self.builder.finish("channels_last")

    def run_kernels(self, image: np.ndarray, quantile: float) -> torch.Tensor:
        """Return the kernels' result. Raises `TransformError`."""
        return to_hwc_tensor(self.executable.apply(image, quantile=quantile))

    def run_library(self, image: np.ndarray, quantile: float) -> torch.Tensor:
        """Return the library's result. Raises `CallFailed`."""
        transform = self.described.transform
        given = self.described.given
        # A class may make a generator in its own module, whose name can change between releases.
        homes = {type(part.transform).__module__ for part in self.described.walk()}
        modules = sorted({*_DRAWING_MODULES, *homes})
        if self.has_users_code:
            modules = [*modules, *list_code_modules(transform)]
        try:
            transform = copy_with_fixed_quantile(transform, quantile, self.has_users_code)
        except UNEXPECTED_RELEASE as error:
            raise d.Declined(f"it cannot be checked against our kernel ({error})") from None
        conversion = Conversion(given.kind, "hwc", None, given.tensor_class)
        chain = Chain([Call(OnMask(transform) if given.is_mask else transform, conversion)])
        # Draws that cannot be fixed are seeded, so that the check is deterministic.
        keys = [hash_name(quantile)] if self.has_users_code else None
        with Undo(), chain.preserving_rng_state(), fixing_quantile(quantile, modules):
            result = chain.apply(image.copy(), keys)
        return to_hwc_tensor(result) if find_kind(result) else torch.empty(0)


def check_parity(described: Described, size: tuple[int, ...], known: dict[Any, str | None]) -> None:
    """Raise `Declined` unless the kernels match the transform and each of its children.

    `size` is the size of a real sample. `known` caches the results of earlier checks.
    """
    for part in described.walk():
        check = ParityCheck(part)
        if check.has_users_code:  # Not cached: settings may change while the equivalent does not.
            cause = _find_difference(check, size)
        else:
            # A class's name, as workers get this cache and should not have to import its library.
            key = repr(type(part.transform)), _pickle_reading(part.reading), part.given
            if key not in known:
                known[key] = _find_difference(check, size)
            cause = known[key]
        if cause is not None:
            raise ParityError(part, cause)


def _pickle_reading(reading: d.Reading) -> bytes:
    """Return a cache key. A table's function is left out, as it just calls the library."""
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {
        d.LookUpTable: lambda table: (d.LookUpTable, (None, table.mean, table.deviation))
    }
    pickler.dump(reading)
    return file.getvalue()


def _find_difference(check: ParityCheck, size: tuple[int, ...]) -> str | None:
    part = check.described
    leaves = list(d.list_effects(part.reading))
    if part.is_pointwise and part.given.is_float:
        is_affine = isinstance(leaves[0], d.LookUpTable) and leaves[0].mean is not None
        if part.given.dtype != "float32" or not is_affine:
            return None  # It can only extend a look-up table, which the library itself computes.
    resizes = any(isinstance(leaf, d.Resize) for leaf in leaves)
    pads = any(isinstance(leaf, d.Crop) and leaf.border for leaf in leaves)
    # The children of a composition have been checked already. Only its draws are left to check.
    is_composition = any(node.children and not node.is_registered for node in part.walk())
    tolerance = _find_tolerance(part.reading, is_composition)
    probes: list[_MakeProbe] = [make_smooth_probe if is_composition else make_varied_probe]
    # Autocontrast does nothing to an image that already has black and white.
    stretches = any(isinstance(leaf, d.AutoContrast | d.HistogramCurve) for leaf in leaves)
    if stretches and not is_composition:
        probes.append(make_smooth_probe)
    sizes = [LARGE if resizes else SMALL]
    for number, quantile in enumerate(_list_quantiles(part)):
        for make_probe in probes:
            image, expected = _run_library(
                check, make_probe, [sizes[number % len(sizes)], size], quantile
            )
            try:
                actual = check.run_kernels(image, quantile)
            except TransformError:
                if isinstance(expected, str):
                    continue
                return "it accepts an image that the kernel rejects"
            if cause := _compare(actual, expected, tolerance):
                return cause
            if (resizes or pads) and not is_composition and len(sizes) == 1:
                sizes += [_scale_size(actual.shape[:2], factor) for factor in _SIZE_FACTORS]
    return None


def _run_library(
    check: ParityCheck, make_probe: _MakeProbe, sizes: list[tuple[int, ...]], quantile: float
) -> tuple[np.ndarray, torch.Tensor | str]:
    """Return the probe, and the library's result or a description of its error.

    If the library rejects the first size, as a large crop would, the next is tried.
    """
    given = check.described.given
    for size in sizes:
        image = make_probe(*size, given.channels)
        image = image / np.float32(255) if given.is_float else image
        try:
            return image, check.run_library(image, quantile)
        except CallFailed as failed:
            error = describe_exception(failed.__cause__ or failed)
    return image, error


def _scale_size(size: Sequence[int], factors: Sequence[float]) -> tuple[int, int]:
    height, width = (
        min(max(round(side * factor), _SHORTEST_SIDE), _LONGEST_SIDE)
        for side, factor in zip(size, factors, strict=True)
    )
    return height, width


def _list_quantiles(part: Described) -> Iterator[float]:
    """Yield a quantile that passes any likely gate, then one per option not checked separately."""
    count = _USERS_QUANTILES if part.is_registered else 3
    first = next(iter(part.reading), None)
    if isinstance(first, d.Branching) and not part.children:
        count = max(count, len(first.branches))
    yield 0.00937
    if not part.is_pointwise:
        yield from ((number + 0.38197) / count for number in range(count))


def _find_tolerance(reading: d.Reading, is_composition: bool) -> _Tolerance:
    leaves = list(d.list_effects(reading))
    is_exact = all(leaf.is_exact for leaf in leaves)
    if is_composition or (not is_exact and _count_value_steps(reading) > 1):
        # A later description can amplify an earlier one's rounding, Solarize without bound.
        limit = 1.5 * min(len(leaves), 4)
        return _Tolerance(limit, limit / 255, _OUTLIER_SHARE)
    # A position halfway between two pixels may round to either of them.
    has_ties = any(
        isinstance(leaf, d.Warp) and (leaf.filter, leaf.rounding) == ("nearest", "opencv")
        for leaf in leaves
    )
    has_ties = has_ties or any(leaf.has_ties for leaf in leaves)
    return _Tolerance(0 if is_exact else 1, _FLOAT_TOLERANCE, _OUTLIER_SHARE if has_ties else 0)


def _count_value_steps(reading: d.Reading) -> int:
    """Return the largest number of descriptions that compute new values for any one sample."""
    total = 0
    for description in reading:
        match description:
            case d.Choice(options, _, count, with_replacement):
                counts = sorted(map(_count_value_steps, options), reverse=True)
                total += sum(counts[:1] * count if with_replacement else counts[:count])
            case d.BlendChains(ops, _, (_, longest)):
                total += 1 + longest * max(map(_count_value_steps, ops))
            case d.When() | d.Let():
                total += max(map(_count_value_steps, description.branches))
            case _:
                total += not description.copies_pixels
    return total


def compare_pixels(reading: d.Reading, actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Return how the results of one library call differ, or None if they are within tolerance."""
    return _compare(actual, expected, _find_tolerance(reading, is_composition=False))


def _compare(
    actual: torch.Tensor, expected: torch.Tensor | str, tolerance: _Tolerance
) -> str | None:
    if isinstance(expected, str):
        return f"it raises {expected}"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return "its result has another size or type"
    if actual.equal(expected):
        return None
    limit = tolerance.for_floats if expected.is_floating_point() else tolerance.for_uint8
    is_close = torch.isclose(actual.float(), expected.float(), 1e-6, limit, equal_nan=True)
    outliers = is_close.numel() - int(is_close.count_nonzero())
    is_within = outliers <= tolerance.outlier_share * is_close.numel()
    return None if is_within else "its pixels are not the same"
