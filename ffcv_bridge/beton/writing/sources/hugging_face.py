"""Reads a Hugging Face dataset's image files as they are, and its class names."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from ffcv_bridge.beton.writing.records import Sample, Source, Text, fetch
from ffcv_bridge.beton.writing.sources.datasets import open_dataset


def is_hugging_face(source: object) -> bool:
    library = sys.modules.get("datasets")  # Users have their own modules of this name, too.
    return hasattr(library, "ClassLabel") and hasattr(source, "cast_column")


def open_hugging_face(dataset: Any, fields: Sequence[str] | None) -> Source:
    library = sys.modules["datasets"]
    if isinstance(dataset, dict):
        raise ValueError(f"The dataset has the splits {list(dataset)}. Pass one of them.")
    features = {
        name: feature for name, feature in (dataset.features or {}).items() if _is_in(name, fields)
    }
    labels = {
        name: feature.names
        for name, feature in features.items()
        if type(feature) is library.ClassLabel
    }
    has_transform = getattr(dataset, "format", {}).get("type") == "custom"
    files = [
        name
        for name, feature in features.items()
        if isinstance(feature, library.Image) and not has_transform and _is_as_stored(name, feature)
    ]
    for name in files:
        dataset = dataset.cast_column(name, library.Image(decode=False))

    def convert(name: str, value: object) -> Any:
        if name in files and isinstance(value, dict):  # A stream's `filter` or `map` decodes them.
            return value["bytes"] or _read_file(library, value["path"])
        return Text(value) if isinstance(value, str) and name not in ("image", "mask") else value

    def read(sample: Sample) -> dict[str, Any]:
        if isinstance(sample.record, Exception):
            raise sample.record
        return {name: convert(name, value) for name, value in sample.record.items()}

    source = open_dataset(dataset)
    class_field = "label" if "label" in labels else next(iter(labels), "label")
    return replace(
        source,
        samples=(fetch(sample.name, read, sample) for sample in source.samples),
        classes=labels.get(class_field, source.classes),
        class_field=class_field,
        drops_alpha="image" in files and features["image"].mode == "RGB",
        applies_exif=True,
    )


def _is_in(name: str, fields: Sequence[str] | None) -> bool:
    return fields is None or name in fields


def _is_as_stored(name: str, feature: Any) -> bool:
    """Whether storing the column's files gives the mode that the column would convert them to."""
    return feature.mode is None or (name, feature.mode) == ("image", "RGB")


def _read_file(library: ModuleType, path: str) -> bytes:
    with library.utils.file_utils.xopen(path, "rb") as file:  # The path may lead into an archive.
        return file.read()
