"""`Dataset`: a .beton file as a map-style torch Dataset, with compiled transforms."""

import copy
import operator
import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch

from ffcv_bridge.adapters.torchvision.marking import mark_for_v2
from ffcv_bridge.beton.reading.files import parse_as_pillow
from ffcv_bridge.beton.reading.samples import SampleReader, refuse_custom_fields
from ffcv_bridge.beton.reading.storage import Storage, StoredField
from ffcv_bridge.beton.reading.values import choose_parser, holds_numbers
from ffcv_bridge.compiler.ir.samples import materialize
from ffcv_bridge.lazy.entry import read_compiled
from ffcv_bridge.lazy.hooks import install_hooks
from ffcv_bridge.lazy.keywords import call_by_keyword
from ffcv_bridge.lazy.trials import explain_dataset
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.explanation import Plan

Transform = Callable[..., Any] | None

_TRANSFORMS = "transform", "target_transform", "transforms"
_TARGET_NAMES = "label", "target"
_ANNOTATION_NAMES = (*_TARGET_NAMES, "annotation", "labels", "mask", "segmentation")


class Dataset(torch.utils.data.Dataset[Any]):
    """A dataset file, for torch's `DataLoader` and everything that builds on it.

    A file of two fields gives pairs of an image and a target. Any other gives dicts. Images and
    masks are PIL images, numbers are Python's, and JSON is parsed.

    Args:
        path: The .beton file.
        transform: Takes the image and returns a new one.
        target_transform: Takes the target and returns a new one. In a dict, the target is the
            field `label` or `target`.
        transforms: Instead of those two: takes `(image, target)` or the dict. Returns the sample.

    All three can be assigned later. Samples are read and batched as after `compile(dataset)`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        transform: Transform = None,
        target_transform: Transform = None,
        transforms: Transform = None,
    ) -> None:
        self._start(_open(os.fspath(path)))
        self.transform = transform
        self.target_transform = target_transform
        self.transforms = transforms
        self._adapt_transforms()

    def _start(self, storage: Storage) -> None:
        install_hooks()
        self._storage = storage
        self._path = storage.path
        self._fingerprint = storage.file.fingerprint
        self._count = int(storage.reader.num_samples)
        self._classes_file = storage.classes_file
        self._adapted: dict[str, tuple[Transform, Any]] = {}
        names = list(storage.fields)
        self._image = _choose_image(storage.fields)
        self._is_pair = len(names) == 2
        targets = (
            name for name in (names if self._is_pair else _TARGET_NAMES) if name != self._image
        )
        self._target = next((name for name in targets if name in names), None)

    @cached_property
    def classes(self) -> list[str] | None:
        """The class names that `write` stored, in label order, or None."""
        return self._classes_file.parse()

    @cached_property
    def targets(self) -> list[Any]:
        """Every sample's target, before any transform. Samples follow changes to this list."""
        return self._read_targets()

    def _read_targets(self) -> list[Any]:
        if self._target is None:
            raise AttributeError(self._describe_missing_target())
        reader = self._readers[self._target]
        if holds_numbers(reader.field):
            return reader.field.metadata.tolist()
        return [materialize(reader.read(index)) for index in range(self._count)]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if not -self._count <= (index := operator.index(index)) < self._count:
            raise IndexError(f"{self._path} has {self._count:,} samples, so none at {index:,}.")
        self._storage.file.check_unchanged()
        return read_compiled(partial(self._read, index % self._count))

    def explain(self) -> Plan:
        """Return what is compiled in the first samples, and which calls need their pixels."""
        return explain_dataset(self)

    def __repr__(self) -> str:
        given = (f", {name}={getattr(self, name)!r}" for name in _TRANSFORMS if getattr(self, name))
        return f"{type(self).__name__}({self._path!r}{''.join(given)})"

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_storage", "_readers")
        }
        return state | {"_adapted": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker needs the hooks before it begins its first batch."""
        install_hooks()
        vars(self).update(state)

    @cached_property
    def _storage(self) -> Storage:
        """Reopen the file in a copy. The constructor sets this in the original."""
        storage = _open(self._path)
        if storage.file.fingerprint != self._fingerprint:
            raise storage.file.make_changed_error()
        return storage

    @cached_property
    def _readers(self) -> dict[str, SampleReader]:
        return {name: SampleReader(field) for name, field in self._storage.fields.items()}

    def _read(self, index: int) -> Any:
        return self._apply({name: self._read_value(name, index) for name in self._readers})

    def _read_value(self, name: str, index: int) -> Any:
        if name != self._target or "targets" not in vars(self):
            return self._readers[name].read(index)
        if len(self.targets) != self._count:
            raise PipelineError(
                f"This Dataset has {len(self.targets):,} targets for {self._count:,} samples.",
                remedy="Keep one for each. To choose samples, use torch's Subset.",
            )
        target = self.targets[index]
        # A transform may change its target in place. A tensor's deep copy has its whole storage.
        return target.clone() if torch.is_tensor(target) else copy.deepcopy(target)

    def _apply(self, record: dict[Any, Any]) -> Any:
        transform, target_transform, transforms = self._adapt_transforms()
        for name, function in ((self._image, transform), (self._target, target_transform)):
            if function is not None:
                record[name] = function(record[name])
        if not self._is_pair:
            return record if transforms is None else transforms(record)
        pair = record[self._image], record[self._target]
        return pair if transforms is None else transforms(*pair)

    def _adapt_transforms(self) -> list[Any]:
        """Return the three transforms, as functions of the stored values."""
        given = [getattr(self, name) for name in _TRANSFORMS]
        if given[2] is not None and (given[0] is not None or given[1] is not None):
            raise PipelineError(
                "A Dataset takes either transforms=, or transform= and target_transform=.",
                remedy="Call the other two from transforms=.",
            )
        if given[1] is not None and self._target is None:
            remedy = "Pass transforms=, which takes the whole dict."
            raise PipelineError(self._describe_missing_target(), remedy=remedy)
        for name, transform in zip(_TRANSFORMS, given, strict=True):
            if name not in self._adapted or self._adapted[name][0] is not transform:
                marked = self._mark(transform) if name == "transforms" else transform
                if name != "target_transform":
                    marked = call_by_keyword(marked, self._image, str(self._target))
                self._adapted[name] = transform, marked
        return [self._adapted[name][1] for name in _TRANSFORMS]

    def _mark(self, transforms: Transform) -> Any:
        names = [self._image, str(self._target)] if self._is_pair else None
        return mark_for_v2(transforms, names, "Pass transforms= a function that first")

    def _describe_missing_target(self) -> str:
        fields = list(self._storage.fields)
        return f"{self._path} has no field 'label' or 'target'. Its fields are {fields}."


def _choose_image(fields: Mapping[str, StoredField]) -> str:
    if "image" in fields:
        return "image"
    candidates = sorted(fields.values(), key=lambda field: field.name in _ANNOTATION_NAMES)
    stored = (field for field in candidates if field.holds_images)
    files = (field for field in candidates if choose_parser(field) is parse_as_pillow)
    return next(chain(stored, files, fields.values())).name


def _open(path: str) -> Storage:
    try:
        return Storage(path, {}, os_cache=False).open_index()
    except PipelineError:
        raise refuse_custom_fields(path) from None
