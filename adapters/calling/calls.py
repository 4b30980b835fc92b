"""Calls foreign transforms on samples. This code runs in the loader's process and in workers."""

import contextlib
import copy
import random
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.adapters.calling.contents import LARGE_BYTES, has_type, stays_in_main_process, walk
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.calling.generators import Generators, preserving_rng_state
from ffcv_bridge.adapters.registry import find_adapter
from ffcv_bridge.compiler.ir.samples import NATURAL_LAYOUT, Kind, find_kind, name_dtype, to_array


@dataclass(frozen=True)
class DeclaredResult:
    """The shape and dtype of each result, as declared to `wrap`."""

    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    is_tensor: bool = False  # Whether the declared dtype was a torch dtype.

    def check(self, result: object) -> None:
        if self.shape is None and self.dtype is None:
            return
        result = result if isinstance(result, torch.Tensor) else to_array(result)
        found = {"shape": tuple(result.shape), "dtype": name_dtype(result.dtype)}
        for name, expected in (("shape", self.shape), ("dtype", self.dtype)):
            if expected is not None and expected != found[name]:
                raise ValueError(
                    f"wrap() was told {name}={expected}, but it returned {found[name]}"
                )


@dataclass(frozen=True)
class Call:
    """A transform, and how a sample is converted for it."""

    transform: Any
    conversion: Conversion
    declared: DeclaredResult = DeclaredResult()
    draws: bool = True  # False if the transform is known to draw no random numbers.


Keys = Sequence[int | None] | None  # A sample's key for each call. See `Chain.apply`.


def isolate(transform: object) -> Any:
    """Return an equivalent transform that can be called and seeded without changing `transform`."""
    if find_adapter(transform).stores_parameters:
        transform = copy_transform(transform)
        share_generators([transform])
    return transform


def share_generators(transforms: Sequence[object]) -> None:
    """Give isolated transforms one pair of generators, which is quicker to seed than many."""
    pair = random.Random(), np.random.default_rng()
    for transform in transforms:
        with contextlib.suppress(*UNEXPECTED_RELEASE):
            find_adapter(transform).set_generators(transform, *pair)


def merge_generators(copies: Sequence[Call]) -> Sequence[Call]:
    """Give each composition inside these calls one pair of generators, in place."""
    for content in walk(copies):
        with contextlib.suppress(*UNEXPECTED_RELEASE):
            if hasattr(type(content), "set_random_state"):
                find_adapter(content).merge_generators(content)
    return copies


def copy_transform(transform: object, substitutes: Mapping[int, Any] | None = None) -> Any:
    """Return a deep copy, with the objects whose ids are in `substitutes` replaced."""
    contents = list(walk(transform))
    kept = {id(content): content for content in contents if _is_never_copied(content)}
    return copy.deepcopy(transform, {**copy_twisters(contents), **kept, **(substitutes or {})})


def copy_twisters(contents: Sequence[object]) -> dict[int, Any]:
    """Return a memo for `deepcopy`, which would copy a `Random`'s 625 numbers one at a time."""
    return {
        id(content): copy.copy(content) for content in contents if type(content) is random.Random
    }


def _is_never_copied(value: Any) -> bool:
    """Large arrays are slow to copy, and a copy of a shared array would miss later changes."""
    if has_type(value, np.ndarray):
        return value.nbytes >= LARGE_BYTES or value.base is not None
    if has_type(value, torch.Tensor) and value.layout == torch.strided:
        return value.is_cpu and (value.nbytes >= LARGE_BYTES or value.is_shared())
    return stays_in_main_process(value)


class Converting:
    """Wraps a child that needs samples of `kind`, in a composition that passes another kind."""

    def __init__(self, transform: object, kind: Kind | None) -> None:
        self.__wrapped__ = transform
        self._kind = kind

    def __call__(self, sample: object) -> Any:
        outer_kind = find_kind(sample)
        given = Conversion(self._kind, NATURAL_LAYOUT[outer_kind])(sample) if outer_kind else sample
        result = find_adapter(self.__wrapped__).call(self.__wrapped__, given)
        if outer_kind is None or self._kind is None or find_kind(result) != self._kind:
            return result
        return Conversion(outer_kind, NATURAL_LAYOUT[self._kind])(result)


class CallFailed(Exception):
    """The call at `position` raised. The original exception is the cause."""

    def __init__(self, position: int) -> None:
        self.position = position


class Chain:
    """A sequence of calls, applied to one sample at a time."""

    def __init__(self, calls: Sequence[Call], device: torch.device | None = None) -> None:
        self._links = [(call, find_adapter(call.transform)) for call in calls]
        self.generators = Generators(
            *(call.transform for call in calls if call.draws), device=device
        )

    def __len__(self) -> int:
        return len(self._links)

    def apply(self, sample: object, keys: Keys) -> Any:
        """Run each call. Raises `CallFailed`.

        If `keys` are given, the first call that may draw has all generators seeded with its key. A
        call whose key is None is skipped: it is in a choice, and this sample did not pick it.
        """
        needs_seed = keys is not None
        for position, (call, _) in enumerate(self._links):
            key = None if keys is None else keys[position]
            if key is None and keys is not None:
                continue
            try:
                if needs_seed and call.draws:
                    self.generators.seed(key or 0)
                    needs_seed = False
                sample = self._call(position, sample, key)
                if sample is None:
                    raise TypeError("it returned None instead of the transformed sample")
                call.declared.check(sample)
            except (Exception, SystemExit) as error:
                raise CallFailed(position) from error
        return sample

    def _call(self, position: int, sample: object, key: int | None) -> Any:
        call, adapter = self._links[position]
        return adapter.call(call.transform, call.conversion(sample))

    def preserving_rng_state(self) -> AbstractContextManager[None]:
        return preserving_rng_state([self.generators])
