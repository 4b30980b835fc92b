"""Reads a Hugging Face dataset's image files as they are, and its class names."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ffcv_bridge.beton.writing.records import Record, Sample, Source, Text, fetch
from ffcv_bridge.beton.writing.sources.datasets import open_dataset


def is_hugging_face(source: object) -> bool:
    library = sys.modules.get("datasets")  # Users have their own modules of this name, too.
    return hasattr(library, "ClassLabel") and hasattr(source, "cast_column")


def open_hugging_face(dataset: Any, fields: Sequence[str] | None) -> Source:
    library = sys.modules["datasets"]
    if isinstance(dataset, dict):
        raise ValueError(f"The dataset has the splits {list(dataset)}. Pass one of them.")
    features = dataset.features or {}
    features = {name: features[name] for name in features if fields is None or name in fields}
    labels = {
        name: list(map(str, feature.names))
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

    def convert(name: str, value: object) -> object:
        if name not in files or not isinstance(value, dict):  # A stream's `map` decodes its files.
            is_text = isinstance(value, str) and name not in ("image", "mask")
            return Text(value) if is_text else value
        if value["bytes"]:
            return value["bytes"]
        # The path may lead into an archive.
        with library.utils.file_utils.xopen(value["path"], "rb") as file:
            return file.read()

    def read(record: Record) -> Record:
        return {name: convert(name, value) for name, value in record.items()}

    source = open_dataset(dataset, fields)
    samples = (
        fetch(sample.name, read, sample.record) if isinstance(sample, Sample) else sample
        for sample in source.samples
    )
    class_field = "label" if "label" in labels else next(iter(labels), "label")
    return replace(
        source,
        samples=samples,
        classes=labels.get(class_field, source.classes),
        class_field=class_field,
        drops_alpha="image" in files and features["image"].mode == "RGB",
        applies_exif=True,
    )


def _is_as_stored(name: str, feature: Any) -> bool:
    """Whether storing the column's files gives the mode that the column would convert them to."""
    return feature.mode is None or (name, feature.mode) == ("image", "RGB")
