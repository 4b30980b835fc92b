"""Reads the records of a torch Dataset or of any iterable."""

import bisect
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ffcv_bridge.beton.reading.images import open_image, restore_sixteen_bits
from ffcv_bridge.beton.writing.naming import name_values
from ffcv_bridge.beton.writing.records import (
    Record,
    Sample,
    Source,
    Unreadable,
    check_regular_file,
    fetch,
)
from ffcv_bridge.beton.writing.sources.folders import doubt_classes, find_train_folder
from ffcv_bridge.compiler.ir.samples import defer, materialize
from ffcv_bridge.lazy.entry import read_keeping_files
from ffcv_bridge.lazy.nodes import Node
from ffcv_bridge.utils.trees import copy_sample, map_leaves

_Fields = Sequence[str] | None


def open_dataset(dataset: object, fields: _Fields) -> Source:
    is_indexed = hasattr(dataset, "__getitem__")
    if not (is_indexed or isinstance(dataset, Iterable)):
        raise ValueError(
            f"Cannot write a {type(dataset).__name__}. Pass a folder, a Dataset or an iterable."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise ValueError(
            f"Cannot write a {type(dataset).__name__} with the keys {list(dataset)!r:.60}. Pass "
            "one of its splits, or an iterable with a tuple or a dict for each sample."
        )
    count = len(dataset) if isinstance(dataset, Sized) else None
    if count is None or not is_indexed or isinstance(dataset, IterableDataset):
        samples = _iterate(dataset, fields)
    else:
        samples = (_fetch_sample(dataset, index, fields) for index in range(count))
    parts = list(_list_parts(dataset))
    source = Source(
        samples,
        count,
        _find_classes(dataset),
        # Such a transform may already give another split's numbers.
        has_fixed_numbers=any(getattr(part, "target_transform", None) for part in parts),
    )
    folder_class = _get_torchvision_class("DatasetFolder")
    if not (parts and all(isinstance(part, folder_class or ()) for part in parts)):
        return source
    return replace(
        source,
        train_split=find_train_folder(Path(parts[0].root)) if hasattr(parts[0], "root") else None,
        class_error=doubt_classes(source.classes or []),
        drops_alpha=all(map(_has_default_loading, parts)),
    )


def _fetch_sample(dataset: Any, index: int, fields: _Fields) -> Sample | Unreadable:
    """Give the path of an `ImageFolder`'s file where possible, so that a JPEG keeps its bytes."""
    folder, row = _locate(dataset, index)
    is_folder = type(folder) is _get_torchvision_class("ImageFolder")
    if is_folder and _has_default_loading(folder) and 0 <= row < len(folder):
        path, label = folder.samples[row]
        return Sample(str(path), name_values(str(path), (Path(path), label), fields))

    def read(name: str) -> Record:
        # A subclass may list names that are not paths.
        if (path := _find_path(folder, row)) and os.path.exists(path):
            check_regular_file(path)
        return _copy(name, read_keeping_files(lambda: dataset[index]), fields)

    return fetch(f"Sample {index}", read, f"Sample {index}")


def _iterate(source: Any, fields: _Fields) -> Iterator[Sample | Unreadable]:
    """An iterator cannot go on after an exception, so `on_error` does not apply to its own."""
    records = iter(source)
    for index in itertools.count():
        try:
            values = read_keeping_files(records.__next__)
        except StopIteration:
            return
        yield fetch(f"Sample {index}", _copy, f"Sample {index}", values, fields)


def _copy(sample: str, values: object, fields: _Fields) -> Record:
    """Return a record of copies, as their source may reuse a buffer or an open file."""
    values = dict(values) if isinstance(values, Mapping) else values
    values = list(values) if isinstance(values, tuple) else values
    copies = read_keeping_files(lambda: map_leaves(_copy_leaf, values))
    return name_values(sample, copies, fields)


def _get_torchvision_class(name: str) -> Any:
    return getattr(sys.modules.get("torchvision.datasets"), name, None)


def _find_classes(dataset: Any) -> list[str] | None:
    if isinstance(names := getattr(dataset, "classes", None), Iterable):
        return list(map(str, names))
    method = getattr(type(dataset), "__getitem__", None)
    if method is ConcatDataset.__getitem__:
        first, *others = map(_find_classes, dataset.datasets)
        return first if all(other == first for other in others) else None
    return _find_classes(dataset.dataset) if method is Subset.__getitem__ else None


def _list_parts(dataset: object) -> Iterator[object]:
    """Yield the datasets that `Subset` and `ConcatDataset` lead to."""
    if isinstance(dataset, Subset | ConcatDataset):
        for part in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _list_parts(part)
    else:
        yield dataset


def _locate(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the dataset and the index that `Subset` and `ConcatDataset` lead to."""
    method = type(dataset).__getitem__
    if method is Subset.__getitem__ and 0 <= index < len(dataset):
        return _locate(dataset.dataset, dataset.indices[index])
    if method is ConcatDataset.__getitem__ and 0 <= index < len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return _locate(dataset.datasets[part], index - start)
    return dataset, index


def _find_path(dataset: object, index: int) -> str | None:
    """Return the path that `dataset[index]` would open, or None if that is unknown."""
    if isinstance(dataset, _get_torchvision_class("DatasetFolder") or ()):
        files = getattr(dataset, "samples", None)  # A subclass may store them differently.
        if isinstance(files, list) and 0 <= index < len(files) == len(dataset):
            return str(files[index][0]) if isinstance(files[index], tuple) else None
    return None


def _has_default_loading(folder: Any) -> bool:
    default = sys.modules["torchvision.datasets.folder"].default_loader
    is_plain = getattr(folder, "loader", None) is default
    return is_plain and folder.transform is None and folder.target_transform is None


def _copy_leaf(value: object) -> object:
    if isinstance(value, str | bytes | int | float | Path):  # These are immutable.
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):  # A copy loses `format`, so restore the mode first.
        return _prefer_file(restore_sixteen_bits(value).copy())
    return copy_sample(value)


def _prefer_file(image: Image.Image) -> Image.Image | bytes:
    """Return the image's JPEG file, if neither its pixels nor its orientation have been changed."""
    node = defer(image)
    content = node.jpeg if isinstance(node, Node) else None
    return content if content and open_image(content).info == image.info else materialize(image)
