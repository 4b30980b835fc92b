"""Reads a folder whose `metadata.jsonl` or `metadata.csv` lists its images, as on Hugging Face."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ffcv_bridge.beton.writing.records import (
    Record,
    Sample,
    Source,
    Text,
    Unreadable,
    fetch,
    mark_skippable,
    refuse,
)
from ffcv_bridge.beton.writing.sources.files import ImageFinder, list_folder, walk_images
from ffcv_bridge.beton.writing.sources.folders import doubt_classes, find_train_folder
from ffcv_bridge.beton.writing.sources.members import load_json
from ffcv_bridge.beton.writing.sources.table import TableOptions, names_files, open_table
from ffcv_bridge.utils.errors import describe_exception

_FILE_NAME = "file_name"


def find_metadata(root: Path, fields: Sequence[str] | None) -> list[Path]:
    """Return such files in `root`, or else in its subfolders. They must have a wanted field."""
    for folders in ([root], sorted(root.glob("*/"))):
        files = [
            place / f"metadata.{kind}" for place in folders for kind in ("jsonl", "csv", "parquet")
        ]
        if files := [file for file in files if file.is_file() and _is_wanted(file, fields)]:
            return files
    return []


def _is_wanted(path: Path, fields: Sequence[str] | None) -> bool:
    with path.open("rb") as file:
        keys = file.readline().lower()
    if path.suffix == ".csv" and _FILE_NAME.encode() not in keys:  # An unrelated table.
        return False
    if fields is None or set(fields) - {"image", "label"}:
        return True
    return "label" in fields and re.search(rb'(^|[,;\t"])label["\s,;]', keys) is not None


def open_metadata(root: Path, files: list[Path]) -> Source:
    """If the images are in several subfolders and have no `label`, those are their classes."""
    samples = [sample for file in files for sample in read_list(file, ImageFinder(file.parent))]
    records = [sample.record for sample in samples if isinstance(sample, Sample)]
    listed = {value for record in records for value in record.values() if isinstance(value, Path)}
    remedy = "List it, or pass {skip} to leave such images out."
    others = (path for path in walk_images(root) if path not in listed)
    strays = [mark_skippable(path, f"{files[0]} does not list {path}.", remedy) for path in others]
    # A faulty line comes first, as it may be the reason for a stray.
    ordered = sorted([*samples, *strays], key=lambda sample: isinstance(sample, Sample))
    source = Source(iter(ordered), len(ordered))
    classes = list_folder(root)[0]
    numbers = {name: number for number, name in enumerate(classes)}
    labels = [numbers.get(_find_top_folder(record.get("image"), root)) for record in records]
    if None in labels or len(set(labels)) < 2:
        return source
    source = replace(source, class_error=doubt_classes(classes))
    if any("label" in record for record in records):
        return source
    for record, label in zip(records, labels, strict=True):
        record["label"] = label
    return replace(source, classes=classes, train_split=find_train_folder(root))


def _find_top_folder(image: object, root: Path) -> str:
    if isinstance(image, Path) and image.is_relative_to(root):
        return image.relative_to(root).parts[0]
    return ""


def read_list(path: Path, finder: ImageFinder) -> Iterator[Sample | Unreadable]:
    """Yield a sample for each line or row. A key `depth_file_name` gives the image `depth`."""
    if path.suffix == ".parquet":
        raise ValueError(
            f"{path} cannot be read. In Python, pass write() a split of "
            'datasets.load_dataset("imagefolder", data_dir=...).'
        )
    if path.suffix == ".csv":
        samples = open_table(path, TableOptions(finder, finder, _FILE_NAME)).samples
    else:
        samples = _read_json_lines(path, finder)
    for sample in samples:
        if isinstance(sample, Sample):
            names = (key.removesuffix(f"_{_FILE_NAME}") for key in sample.record)
            sample = Sample(sample.name, dict(zip(names, sample.record.values(), strict=True)))
        yield sample


def _read_json_lines(path: Path, finder: ImageFinder) -> Iterator[Sample | Unreadable]:
    rows: dict[str, Record] = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                name = f"Line {number} of {path}"
                rows[name] = _parse_line(name, line)
    keys = dict.fromkeys(key for row in rows.values() for key in row)
    image = _FILE_NAME if _FILE_NAME in keys else "image"

    def list_values(key: str) -> Iterator[object]:
        """A repeat of the image's own path says where the sample came from."""
        return (None if row.get(key) == row.get(image) else row.get(key) for row in rows.values())

    files = [key for key in keys if names_files(key, list_values(key), finder)]
    if not files and image not in keys:
        raise refuse(
            f"{path} names no images.",
            f"Give each line a {_FILE_NAME!r}, or choose only `image` and `label` with {{fields}}.",
        )

    def convert(key: str, value: object) -> object:
        if key == image or key in files:
            return finder.find(str(value))
        return Text(value) if isinstance(value, str) else value

    def read(row: Record) -> Record:
        return {"image" if key == image else key: convert(key, row.get(key)) for key in keys}

    return (fetch(name, read, row) for name, row in rows.items())


def _parse_line(name: str, line: bytes) -> Record:
    try:
        if not isinstance(row := load_json(line), dict):
            raise ValueError(f"it is a {type(row).__name__}")
    except ValueError as error:
        problem = f"{name} is not a JSON object: {describe_exception(error)}."
        raise ValueError(f"{problem} Write one object on each line.") from error
    return row
