"""Lets kernels draw for an albumentations transform that nobody has seeded.

Such a transform draws from generators of its own, which start from the system's entropy. So there
is no stream to match. We seed those generators from torch's seed, which makes runs repeatable and
keeps a DataLoader's workers apart, and take the kernels' key from them.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from ffcv_bridge.adapters.albumentations.adapter import AlbumentationsAdapter
from ffcv_bridge.adapters.base import copy_with
from ffcv_bridge.adapters.calling.describing import Described, describe
from ffcv_bridge.adapters.calling.generators import seed_generator
from ffcv_bridge.adapters.parity.transforms import check_parity
from ffcv_bridge.compiler.codegen.builder import ProgramPart
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.ir.spec import InputSpec
from ffcv_bridge.lazy.array import LazyArray, wrap_array
from ffcv_bridge.lazy.checks import verdicts
from ffcv_bridge.lazy.hooks.settings import SettingsCache
from ffcv_bridge.lazy.nodes import make_spec
from ffcv_bridge.lazy.programs import Fragment
from ffcv_bridge.lazy.recording import CHECKED_SIZE, extend
from ffcv_bridge.lazy.scope import scope
from ffcv_bridge.lazy.tensor import Pixels, make_tensor
from ffcv_bridge.utils.errors import SampleError, TransformError
from ffcv_bridge.utils.hashing import hash_name

_MAX_CHECKS = 16  # Of one class. Code that keeps changing a setting would spend its time on them.


class _Compiled(NamedTuple):
    fragments: tuple[Fragment, ...]  # For the image, and perhaps for its mask.
    draws: bool
    names: tuple[str, ...]  # Of the transforms in it.


class _Undrawn(Mapping[str, Any]):
    """The `params` of a transform whose parameters were drawn in a kernel."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TransformError(
            "This transform's parameters were drawn in a kernel, so it has no `params`.",
            remedy="Give its Compose a seed, which makes the library draw them.",
        )

    __getitem__ = __iter__ = __len__ = copy = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class TorchSeed:
    """Tells when the program has seeded torch, even with the same number as before."""

    resets = 0
    _last: tuple[int, int] | None = None
    _numbers = itertools.count()

    @classmethod
    def follow(cls, adapter: AlbumentationsAdapter, transform: Any) -> None:
        """Seed an unseeded transform's own generators, once for each time that torch is seeded."""
        if scope.is_seeded or adapter.is_seeded(transform):
            return
        if cls._last != (now := (torch.initial_seed(), cls.resets)):
            cls._last = now
            cls._numbers = itertools.count()
        python, numpy = adapter.find_generators(transform)
        if vars(python).get("_torch_seed") is not cls._last:
            python._torch_seed = cls._last
            for generator in (python, numpy):
                seed_generator(generator, hash_name(now[0], next(cls._numbers)))


_compiled = SettingsCache[_Compiled]()
_checks = Counter[type]()
_UNDRAWN = _Undrawn()


def apply_keyed(adapter: AlbumentationsAdapter, transform: Any, data: dict[str, Any]) -> Any:
    """Return the result of a transform that is applied for certain. Raises `Declined`."""
    keys = [key for key in data if adapter.acts_on(transform, key) and data[key] is not None]
    if not {"image"} <= set(keys) <= {"image", "mask"}:
        raise d.Declined("kernels draw only for an image and its mask")
    image = data["image"]
    nodes = [image.node]
    specs = [image.node.spec]
    if "mask" in keys:
        mask = data["mask"]
        is_flat = getattr(mask, "shape", None) == image.shape[:2]
        if not is_flat or type(wrapped := wrap_array(mask[..., None])) is not LazyArray:
            raise d.Declined("kernels take uint8 masks of two axes")
        nodes.append(wrapped.node)
        specs.append(InputSpec("numpy", wrapped.node.spec.dtype, 1, is_mask=True))
    family = adapter.list_family(transform)
    if "applied_transforms" in data or any(map(adapter.records_calls, family)):
        raise d.Declined("it records its parameters")
    settings = [(type(member).__name__, adapter.list_settings(member)) for member in family]
    inputs = *map(type, family), *specs
    compiled = _compiled.find(settings, inputs, lambda: _compile(adapter, transform, specs))
    is_table = len(family) == 1 and not compiled.draws and adapter.read_statistics(transform)
    if not is_table and any(map(adapter.is_seeded, family)):
        raise d.Declined("it is seeded, so it keeps its library's draws")
    key = adapter.find_generators(transform)[0].getrandbits(64) if compiled.draws else 0
    try:
        results = [
            extend(compiled.names[0], node, fragment, key)
            for node, fragment in zip(nodes, compiled.fragments, strict=True)
        ]
    except SampleError:
        raise d.Declined("the library has an error for this image") from None
    for member in family if compiled.draws else ():
        if "params" in vars(member):
            member.params = _UNDRAWN
    if scope.log:
        for name in compiled.names:
            scope.log.note_transform(name, specs[0])
    if "mask" in keys:
        data = data | {"mask": results[1].evaluate().reshape(results[1].size)}
    if results[0].spec.kind == "numpy":
        return data | {"image": LazyArray(results[0])}
    return data | {"image": make_tensor(Pixels((results[0],), is_interleaved=True))}


def _compile(adapter: AlbumentationsAdapter, transform: Any, specs: list[InputSpec]) -> _Compiled:
    """A composition draws whether it applies. For any other transform, the library has done so."""
    certain = transform if adapter.is_composition(transform) else copy_with(transform, p=1.0)
    fragments = []
    for given in specs:
        described = describe(certain, given)
        if any(part.is_registered for part in described.walk()):
            raise d.Declined("it contains a registered class")
        if _checks[type(transform)] < _MAX_CHECKS:
            _check(adapter, described)
        result = make_spec(described.result.kind, described.result.dtype, described.result.channels)
        fragments.append(Fragment([ProgramPart(described.reading)], given, result))
    _checks[type(transform)] += 1
    family = adapter.list_family(transform)
    names = [type(member).__name__ for member in family if not adapter.is_composition(member)]
    draws = d.draws(fragments[0].parts[0].reading)
    return _Compiled(tuple(fragments), draws, tuple(names) or ("Compose",))


def _check(adapter: AlbumentationsAdapter, described: Described) -> None:
    """A sequence is checked step by step, as a later step can amplify a difference in rounding."""
    if adapter.split(described.transform) is None:
        check_parity(described, CHECKED_SIZE, verdicts)
    else:
        for child in described.children:
            _check(adapter, child)
