"""Probing: runs steps on a few real samples, to learn the shapes and types of their results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ffcv_bridge.beton.reading.storage import Storage, StoredField
from ffcv_bridge.compiler.ir.samples import find_kind, to_array
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.resources import Resources
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.loading.runtime.tasks.decoders import ReadFiles
from ffcv_bridge.loading.runtime.tasks.program import make_image_reader
from ffcv_bridge.loading.sampling.keys import derive_sample_keys
from ffcv_bridge.loading.workers.copies import copy_for_probing
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.errors import DataError, PipelineError, TransformError
from ffcv_bridge.utils.trees import copy_sample, map_leaves

SAMPLES = 4
_MAX_SEARCHED = 256  # How many samples to search for undamaged ones, unless damage is skipped.
# Probes skip larger images if smaller ones are near, as they would take much time and memory.
_HUGE_PIXELS = 1 << 22
_HUGE_FILE_BYTES = 1 << 22


class Prober:
    """Runs probes, with draws that are the same for every seed and epoch.

    A probe value is a batch, or a list, of `SAMPLES` samples.
    """

    def __init__(self, resources: Resources, batch_size: int) -> None:
        self.resources = resources
        self.batch_size = batch_size

    @property
    def indices(self) -> np.ndarray:
        return np.arange(SAMPLES)

    def run(self, task: Task, *values: object, full_batch: bool = False) -> Any:
        """Run `task` on copies of `values`. Use `full_batch` if it may assume the batch size."""
        return _cut(self.run_on(self.batch_size if full_batch else SAMPLES, task, *values))

    def run_on(self, count: int, task: Task, *values: object, draw: int = 0) -> Any:
        """Run `task` on `values`, repeated to `count` samples, and return its result as it is."""
        inputs = (_resize(value, count) for value in values)
        return self._resolve(self._make_batch(count, draw), task, *inputs)

    def copy(self, transform: object) -> Any:
        """Copy a transform, so that probing does not change its counters or statistics."""
        return copy_for_probing(transform, self.resources.arrays)

    def _make_batch(self, count: int, draw: int = 0) -> InFlightBatch:
        indices = np.resize(self.indices, count)
        return InFlightBatch(
            indices, derive_sample_keys(0, draw, indices, np.arange(count)), self.resources
        )

    def _resolve(self, batch: InFlightBatch, task: Task, *inputs: object) -> object:
        try:
            return batch.resolve(task.run(batch, *inputs))
        except TransformError as error:
            remedies = {"remedy": error.remedy, "cli_remedy": error.cli_remedy}
            raise PipelineError(error.problem, **remedies) from error.__cause__


class DatasetProber(Prober):
    """Probes with the first undamaged samples among the indices in `eligible`."""

    def __init__(
        self,
        resources: Resources,
        batch_size: int,
        storage: Storage,
        fields: Sequence[StoredField],
        readers: list[ReadFiles],
        eligible: np.ndarray,
        skips_damage: bool = False,
    ) -> None:
        super().__init__(resources, batch_size)
        self._readers = readers
        self._skips_damage = skips_damage
        self._storage = storage
        self._fields = fields
        self._eligible = eligible

    @cached_property
    def indices(self) -> np.ndarray:
        valid: list[int] = []
        first_error = None
        for part in self._list_chunks():
            damaged: dict[int, DataError] = {}
            for field in self._fields:
                damaged |= self.find_damage(field, part)
            first_error = first_error or next(iter(damaged.values()), None)
            valid += np.delete(part, list(damaged)).tolist()
            if len(valid) >= SAMPLES:
                break
        if valid:
            return np.resize(np.array(valid, self._eligible.dtype), SAMPLES)
        assert first_error is not None
        if self._skips_damage:
            raise DataError(
                f"All {len(self._eligible):,} samples of this loader are damaged. "
                f"{first_error.problem}",
                remedy="Write the dataset again.",
            )
        raise first_error

    def _list_chunks(self) -> Iterator[np.ndarray]:
        """Yield chunks of indices, huge samples last, as probes run each epoch and copy inputs."""
        near, far = np.split(self._eligible, [_MAX_SEARCHED])
        is_huge = np.zeros(len(near), bool)
        for field in self._fields:
            if field.holds_images:
                metadata = field.metadata[near]
                is_huge |= metadata["height"] * metadata["width"].astype(np.int64) > _HUGE_PIXELS
            elif field.holds_bytes:
                is_huge |= field.extents.sizes[near] > _HUGE_FILE_BYTES
        near = near[np.argsort(is_huge, kind="stable")]
        for field in self._fields:
            if field.holds_images and field.sizes_differ:
                _bring_other_shape_forward(near[: np.count_nonzero(~is_huge)], field)
        for part in (near, far)[: 1 + self._skips_damage]:
            yield from (part[start : start + SAMPLES] for start in range(0, len(part), SAMPLES))

    def find_damage(self, field: StoredField, indices: np.ndarray) -> dict[int, DataError]:
        """Return the error of each damaged sample, by its position in `indices`."""
        batch = self._make_unkeyed_batch(indices)
        with self._load(batch):
            damaged = dict(field.find_damage(indices, batch.pages))
        rows = np.delete(np.arange(len(indices)), list(damaged))
        readers: list[Task] = [reader for reader in self._readers if reader.field is field]
        readers += [make_image_reader(field, f"Field {field.name!r}")] if field.holds_images else []
        for reader in readers if len(rows) else ():
            batch = self._make_unkeyed_batch(indices[rows])
            self._read(batch, reader)
            damaged |= {int(rows[row]): error for row, error in batch.damaged.items()}
        return damaged

    def read(self, task: Task, *, full_batch: bool = False) -> Any:
        """Run a task that reads from the file."""
        return self._read(self._make_batch(self.batch_size if full_batch else SAMPLES), task)

    def _make_unkeyed_batch(self, indices: np.ndarray) -> InFlightBatch:
        return InFlightBatch(indices, np.zeros(len(indices), np.uint64), self.resources)

    def _read(self, batch: InFlightBatch, task: Task) -> object:
        with self._load(batch):
            return _cut(self._resolve(batch, task))

    @contextmanager
    def _load(self, batch: InFlightBatch) -> Iterator[None]:
        order = (batch.indices, len(batch.indices))
        readers = self.resources.readers
        with self._storage.open_pages(*order, self._fields, readers) as batch.pages:
            batch.load_pages()
            yield


def _bring_other_shape_forward(indices: np.ndarray, field: StoredField) -> None:
    """Reorder `indices` in place, so that the probes show whether results differ in size."""
    heights, widths = (field.metadata[side][indices].astype(int) for side in ("height", "width"))
    has_other_ratio = heights * widths[:1] != widths * heights[:1]
    is_other = has_other_ratio if has_other_ratio.any() else heights != heights[:1]
    if is_other.any() and (first := is_other.argmax()) >= SAMPLES:
        indices[[SAMPLES - 1, first]] = indices[[first, SAMPLES - 1]]


def are_alike(samples: object) -> bool:
    """Whether the probe samples can be stacked."""
    return not isinstance(samples, list) or all(
        _are_alike(sample, samples[0]) for sample in samples
    )


def equalize_sizes(samples: object) -> object:
    """Replace samples of another size with the first, so that the probes can form a batch."""
    if not isinstance(samples, list):
        return samples
    return [sample if _are_alike(sample, samples[0]) else samples[0] for sample in samples]


def _are_alike(one: object, other: object) -> bool:
    return map_leaves(_find_shape, one) == map_leaves(_find_shape, other)


def _find_shape(leaf: Any) -> object:
    if (kind := find_kind(leaf)) is None:
        return None
    return to_array(leaf).shape if kind == "pil" else (tuple(leaf.shape), leaf.dtype)


def _cut(result: object) -> object:
    if isinstance(result, tuple | dict):
        return map_leaves(lambda leaf: _repeat(leaf, SAMPLES), result)
    return _repeat(result, SAMPLES)


def _resize(value: object, count: int) -> object:
    """Like `_repeat`, but also for the tuple or dict of batches that nested samples make."""
    if type(value) is dict:
        return {name: _resize(part, count) for name, part in value.items()}
    if type(value) is tuple:
        return tuple(_resize(part, count) for part in value)
    return _repeat(value, count)


def _repeat(value: object, count: int) -> object:
    """Return a copy of a batch or a list, cut or repeated to `count` samples."""
    if isinstance(value, list):
        return [copy_sample(value[row % len(value)]) for row in range(count)]
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim and len(value):
        return value[np.arange(count) % len(value)]
    return value
