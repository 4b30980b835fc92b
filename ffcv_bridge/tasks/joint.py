"""Tasks that bring the fields of a `Joint` together, check them, and part them again."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ffcv_bridge.adapters.samples import Layout, find_kind, name_dtype, to_array
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.errors import TransformError
from ffcv_bridge.runtime.job import Job


class Zip:
    """Makes a tuple for each sample, of its part in each batch."""

    def run(self, job: Job, *batches: Any) -> list[tuple[Any, ...]]:
        return list(zip(*batches, strict=True))


@dataclass(frozen=True)
class Pluck:
    """Takes one part of each sample's tuple."""

    number: int

    def run(self, job: Job, samples: list[tuple[Any, ...]]) -> list[Any]:
        return [sample[self.number] for sample in samples]


def measure(batch: Any, layout: Layout | None) -> np.ndarray:
    """Return the height and width of each image."""
    axes = slice(-2, None) if layout == "chw" else slice(2)
    if not isinstance(batch, list):
        return np.tile(batch.shape[1:][axes], (len(batch), 1))
    return np.array([e.size[::-1] if isinstance(e, Image.Image) else e.shape[axes] for e in batch])


@dataclass(frozen=True)
class Measure:
    layout: Layout | None

    def run(self, job: Job, batch: Any) -> np.ndarray:
        return measure(batch, self.layout)


@dataclass(frozen=True)
class ReadSizes:
    """`Measure` for images that are still in the file, of which only a crop may be decoded."""

    field: StoredField

    def run(self, job: Job) -> np.ndarray:
        metadata = self.field.metadata[job.indices]
        return np.column_stack([metadata["height"], metadata["width"]])


def standardise_masks(batch: Any, batch_axes: int = 1) -> Any:
    """Return masks as arrays or tensors of numbers, each with three axes."""
    if isinstance(batch, list):
        return [standardise_masks(each, 0) for each in batch]
    batch = to_array(batch) if find_kind(batch) == "pil" else batch
    if name_dtype(batch.dtype) == "bool":
        batch = batch.astype(np.uint8) if isinstance(batch, np.ndarray) else batch.byte()
    return batch[..., None] if batch.ndim == batch_axes + 2 else batch


@dataclass(frozen=True)
class MatchSizes:
    """Passes on masks or images that have the sizes of the images in the field `leader`."""

    site: str
    leader: str
    layout: Layout | None
    holds_masks: bool

    def run(self, job: Job, batch: Any, sizes: np.ndarray) -> Any:
        batch = standardise_masks(batch) if self.holds_masks else batch
        found = measure(batch, self.layout)
        for row in np.flatnonzero((found != sizes).any(axis=1)):
            own, wanted = (" x ".join(map(str, each[row])) for each in (found, sizes))
            raise TransformError(
                f"{self.site}: sample {job.indices[row]} is {own} pixels here, but {wanted} in "
                f"field {self.leader!r}, so they would not stay aligned. Store them at one size, "
                "and resize or crop them inside the Joint, not before it."
            )
        return batch
