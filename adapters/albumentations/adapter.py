"""Recognises, calls and seeds albumentations' transforms, and splits up its compositions."""

import functools
import sys
from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from ffcv_bridge.adapters.albumentations import (
    colours,
    distortions,
    filters,
    geometry,
    noise,
    resizes,
    targets,
)
from ffcv_bridge.adapters.base import JointAdapter, copy_with, name_exact_class
from ffcv_bridge.adapters.settings import Setting
from ffcv_bridge.compiler.ir.descriptions import Choice, Declined, Reading
from ffcv_bridge.compiler.ir.roles import EVERYTHING, IMAGE, PIXELS, Role, Targets
from ffcv_bridge.compiler.ir.samples import Kind
from ffcv_bridge.compiler.ir.spec import InputSpec

# Each of these is applied with probability `p`, unless its parent passes `force_apply`.
_COMPOSITIONS = ("Compose", "Sequential", "OneOf")
_NEVER_FORCED = ("SomeOf", "RandomOrder")  # From 2.0.6 on. See `_weights_children`.
_TAKES_FLOATS = {name for module in (colours, geometry, noise) for name in module.ANY_DTYPE_READERS}


def _has_own_generators() -> bool:
    """Whether the installed release stores RNGs on its transforms, as 1.4.21 and later do.

    The parity check cannot fix the draws of an earlier release. Its compositions and its
    `always_apply` also follow other rules, so none of its transforms is split up or compiled.
    """
    return hasattr(sys.modules["albumentations"].BasicTransform, "set_random_state")


def _weights_children(composition: object) -> bool:
    """Whether the composition picks children in proportion to their `p`, and then forces them.

    `OneOf` does. So do `SomeOf` and `RandomOrder` before 2.0.6, which can be forced themselves.
    """
    return hasattr(composition, "transforms_ps")


class AlbumentationsAdapter(JointAdapter):
    package = "albumentations"
    readers = geometry.READERS | distortions.READERS | resizes.READERS
    readers |= colours.READERS | filters.READERS | noise.READERS
    containers = (*_COMPOSITIONS, *_NEVER_FORCED)
    drawing_modules = ("albumentations.augmentations.dropout.transforms",)
    mask_kind = "numpy"
    stores_parameters = True
    # Attributes that are no settings. `processors` matter only to boxes and keypoints.
    call_state = frozenset({"_key2func", "params", "processors", "py_random", "random_generator"})
    call_state |= {"_available_keys", "check_each_transform", "seed", "transforms"}

    def owns(self, transform: object) -> bool:
        library = sys.modules.get(self.package)
        transform = transform.func if isinstance(transform, functools.partial) else transform
        return library is not None and isinstance(
            transform, (library.BasicTransform, library.BaseCompose)
        )

    def list_kinds(self, transform: object) -> tuple[Kind, ...]:
        return ("numpy",)

    def name_class(self, transform: Any) -> str | None:
        # Children have `processors` too, but only the outermost Compose converts the points.
        is_compose = isinstance(transform, sys.modules[self.package].Compose)
        has_points = is_compose and transform.processors and getattr(transform, "main_compose", 1)
        is_plain = not (has_points or getattr(transform, "replay_mode", False))
        module = f"{self.package}.pytorch" if "Tensor" in type(transform).__name__ else self.package
        return name_exact_class(transform, module) if is_plain and _has_own_generators() else None

    def split(self, transform: Any) -> Sequence[Any] | None:
        is_list = self.name_class(transform) in ("Compose", "Sequential") and transform.p >= 1
        return transform.transforms if is_list and self._owns_children(transform) else None

    def choose(self, transform: Any) -> Choice | None:
        name = self.name_class(transform)
        if self.is_composition(transform):
            if name not in self.containers or not self._owns_children(transform):
                return None
        elif name is None:
            return None
        if (probability := Setting("p", transform.p).number()) < 1:
            return Choice.gate(probability, [copy_with(transform, p=1.0)])
        settings: dict[str, Any] = {}
        if name in _NEVER_FORCED:
            count = Setting("n", transform.n).integer(low=0)
            settings = {"count": count, "replace": transform.replace, "sort": name == "SomeOf"}
            if not _weights_children(transform):
                return Choice.evenly([[child] for child in transform.transforms], **settings)
        elif name != "OneOf":
            return None
        weights = Setting("p", transform.transforms_ps).numbers(low=0)
        options = tuple((self._force(child),) for child in transform.transforms)
        return Choice(options, tuple(weights), **settings)

    def _owns_children(self, composition: Any) -> bool:
        return all(map(self.owns, composition.transforms))

    def _ignores_forcing(self, composition: object) -> bool:
        return self.name_class(composition) in _NEVER_FORCED and not _weights_children(composition)

    def _force(self, child: Any) -> Any:
        """Return a transform that behaves like `child` called with `force_apply=True`."""
        name = self.name_class(child)
        library = sys.modules[self.package]
        if self._ignores_forcing(child):
            return child
        if name in self.containers or (name and isinstance(child, library.BasicTransform)):
            return copy_with(child, p=1.0) if child.p > 0 or name in self.containers else child
        return functools.partial(child, force_apply=True)

    def read(self, transform: object, given: InputSpec) -> Reading:
        if not _has_own_generators():
            raise Declined("albumentations is compiled from release 1.4.21 on")
        if given.kind != "numpy":
            raise Declined("it expects NumPy arrays")
        equivalent = targets.make_mask_equivalent(transform) if given.is_mask else transform
        reading = super().read(equivalent, given)
        if given.is_float and type(transform).__name__ not in _TAKES_FLOATS:
            raise Declined("albumentations is compiled for uint8; put it before Normalize")
        return reading

    def set_generators(self, transform: Any, python: object, numpy: object) -> None:
        transform.set_random_seed(None)  # Its own seed no longer decides its draws.
        transform.set_random_state(numpy, python)

    def merge_generators(self, transform: Any) -> None:
        if self.hooks_children and not any(map(self.is_seeded, self.list_family(transform))):
            transform.set_random_state(transform.random_generator, transform.py_random)

    def list_family(self, transform: Any) -> list[Any]:
        """The transform and all those inside it. `ColorJitter`'s `transforms` are functions."""
        children = transform.transforms if self.is_composition(transform) else ()
        return [transform, *(member for child in children for member in self.list_family(child))]

    def is_composition(self, transform: object) -> bool:
        return isinstance(transform, sys.modules[self.package].BaseCompose)

    def find_generators(self, transform: Any) -> tuple[Any, Any]:
        """The Python and the NumPy generator that a call of the transform itself draws from."""
        return transform.py_random, transform.random_generator

    def is_seeded(self, transform: Any) -> bool:
        """Whether the user chose its draws. The system's entropy would be a far larger number."""
        entropy = getattr(self.find_generators(transform)[1].bit_generator._seed_seq, "entropy", 0)
        return transform.seed is not None or not isinstance(entropy, int) or entropy < 1 << 64

    def list_settings(self, transform: object) -> list[Any]:
        """Everything that decides what it does to an image and a mask, apart from its children."""
        settings = [item for item in vars(transform).items() if item[0] not in self.call_state]
        return [settings, len(getattr(transform, "transforms", ()))]

    def acts_on(self, transform: object, key: str) -> bool:
        """Whether it may change the target of that name."""
        return key in getattr(transform, "_key2func", (key,))

    @property
    def hooks_children(self) -> bool:
        """Whether compositions call their children, which first decide if they apply."""
        return hasattr(sys.modules[self.package].BasicTransform, "should_apply")

    def records_calls(self, transform: object) -> bool:
        """Whether its result includes the parameters that it drew."""
        return any(
            getattr(transform, name, False) for name in ("deterministic", "save_applied_params")
        )

    def call(self, transform: object, sample: object) -> Any:
        return self.invoke(transform, {"image": sample})["image"]

    def invoke(self, transform: Any, data: dict[str, Any]) -> Any:
        """Call the transform with targets, by keyword."""
        return transform(**data)

    def read_statistics(self, transform: Any) -> tuple[Any, Any] | None:
        if name_exact_class(transform, self.package) != "Normalize":
            return None
        if getattr(transform, "normalization", "standard") != "standard":
            return None
        peak = transform.max_pixel_value
        return np.multiply(transform.mean, peak), np.multiply(transform.std, peak)

    def check_roles(self, transform: object, roles: Set[Role]) -> None:
        targets.check_roles(transform, roles)

    def list_changed(self, transform: object) -> frozenset[Role]:
        name = self.name_class(transform)
        if name is None or getattr(transform, "targets_as_params", None):
            return EVERYTHING
        is_dropout = name in ("CoarseDropout", "Erasing", "GridDropout")
        if is_dropout and getattr(transform, "fill_mask", "unknown") is None:
            return EVERYTHING - {"mask"}
        if isinstance(transform, sys.modules[self.package].ImageOnlyTransform):
            return IMAGE
        return PIXELS if name == "ToTensorV2" else EVERYTHING

    def find_owner(self, transform: object, field: str, given: Targets) -> Role:
        return targets.find_owner(transform, field, given)

    def call_jointly(self, transform: object, given: Targets) -> Targets:
        return targets.call(transform, given, self.invoke)
