"""Tasks that zip the fields of a `Joint`, check their sizes, and unzip them again."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.compiler.ir.samples import Layout, find_kind, name_dtype, to_array
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.utils.errors import TransformError


class Zip(Task):
    """Makes one tuple per sample, with that sample's value in each field."""

    may_overwrite = False

    def run(self, batch: InFlightBatch, *values: object) -> list[tuple[object, ...]]:
        return list(zip(*values, strict=True))


@dataclass(frozen=True)
class Pluck(Task):
    """Takes one item of each sample's tuple."""

    number: int

    may_overwrite = False

    def run(self, batch: InFlightBatch, samples: list[tuple[object, ...]]) -> list[object]:
        return [sample[self.number] for sample in samples]

    def __str__(self) -> str:
        return f"Pluck({self.number})"


def measure(value: Any, layout: Layout | None) -> np.ndarray:
    """Return the height and width of each image."""
    axes = slice(-2, None) if layout == "chw" else slice(2)
    if not isinstance(value, list):
        return np.tile(value.shape[1:][axes], (len(value), 1))
    sizes = [
        image.size[::-1] if isinstance(image, Image.Image) else image.shape[axes] for image in value
    ]
    return np.array(sizes)


@dataclass(frozen=True)
class Measure(Task):
    layout: Layout | None

    may_overwrite = False

    def run(self, batch: InFlightBatch, value: object) -> np.ndarray:
        return measure(value, self.layout)


@dataclass(frozen=True)
class ReadSizes(Task):
    """Like `Measure`, but reads the metadata, so that decoding can still be limited to a crop."""

    field: StoredField

    def run(self, batch: InFlightBatch) -> np.ndarray:
        metadata = self.field.metadata[batch.indices]
        return np.column_stack([metadata["height"], metadata["width"]])


def standardise_masks(value: Any, batch_axes: int = 1) -> Any:
    """Return masks as arrays or tensors of numbers, each with three axes."""
    if isinstance(value, list):
        return [standardise_masks(mask, 0) for mask in value]
    value = to_array(value) if find_kind(value) == "pil" else value
    if name_dtype(value.dtype) == "bool":
        value = value.astype(np.uint8) if isinstance(value, np.ndarray) else value.byte()
    return value[..., None] if value.ndim == batch_axes + 2 else value


@dataclass(frozen=True)
class MatchSizes(Task):
    """Checks that masks or images have the sizes that another step has measured."""

    site: str
    origin: str  # Where those sizes were measured, for messages.
    layout: Layout | None
    holds_masks: bool

    def run(self, batch: InFlightBatch, value: object, sizes: np.ndarray) -> object:
        value = standardise_masks(value) if self.holds_masks else value
        found = measure(value, self.layout)
        for row in np.flatnonzero((found != sizes).any(axis=1)):
            own, wanted = (" x ".join(map(str, table[row])) for table in (found, sizes))
            raise TransformError(
                f"{self.site}: sample {batch.indices[row]} is {own} pixels here, but {wanted} "
                f"{self.origin}, so the fields would not stay aligned.",
                remedy="Store them at one size, and resize or crop them inside the Joint, not "
                "before it.",
            )
        return value
