"""Reads the records of a torch Dataset or of any iterable."""

import bisect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ffcv_bridge.dataset.images import restore_sixteen_bits
from ffcv_bridge.trees import copy_sample, map_leaves
from ffcv_bridge.writing.records import Sample, Source, fetch
from ffcv_bridge.writing.sources.folders import describe_special_files, describe_splits, is_special


def open_dataset(source: Any) -> Source:
    classes = _find_classes(source)
    count = len(source) if isinstance(source, Sized) else None
    if count is None or not hasattr(source, "__getitem__") or isinstance(source, IterableDataset):
        return Source(_iterate(source), count, classes)
    paths = ((index, _find_path(*_locate(source, index))) for index in range(count))
    special = {index: path for index, path in paths if path and is_special(path)}
    indices = (index for index in range(count) if index not in special)
    notes = describe_special_files(set(special.values()))
    if isinstance(source, _get_torchvision_class("DatasetFolder") or ()):
        notes += describe_splits(classes or [])
    samples = (_fetch_sample(source, index) for index in indices)
    return Source(samples, count - len(special), classes, notes)


def _fetch_sample(source: Any, index: int) -> Sample:
    """Give the path of an `ImageFolder`'s file where possible, so that a JPEG keeps its bytes."""
    folder, row = _locate(source, index)
    is_folder = type(folder) is _get_torchvision_class("ImageFolder")
    if is_folder and _has_default_loading(folder) and 0 <= row < len(folder):
        path, label = folder.samples[row]
        return Sample(str(path), (Path(path), label))
    return fetch(f"Sample {index}", lambda: _copy(source[index]))


def _iterate(source: Any) -> Iterator[Sample]:
    if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise ValueError(
            f"Cannot write a {type(source).__name__}. Pass a folder, a Dataset or an iterable."
        )
    return (fetch(f"Sample {index}", _copy, record) for index, record in enumerate(source))


def _get_torchvision_class(name: str) -> Any:
    return getattr(sys.modules.get("torchvision.datasets"), name, None)


def _find_classes(dataset: Any) -> list[str] | None:
    if isinstance(names := getattr(dataset, "classes", None), Iterable):
        return list(map(str, names))
    method = getattr(type(dataset), "__getitem__", None)
    if method is ConcatDataset.__getitem__:
        first, *others = map(_find_classes, dataset.datasets)
        return first if all(it == first for it in others) else None
    return _find_classes(dataset.dataset) if method is Subset.__getitem__ else None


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


def _find_path(dataset: Any, index: int) -> str | None:
    """Return the path that `dataset[index]` would open, or None if that is unknown."""
    if isinstance(dataset, _get_torchvision_class("DatasetFolder") or ()):
        files = getattr(dataset, "samples", None)  # A subclass may store them differently.
        if isinstance(files, list) and 0 <= index < len(files) == len(dataset):
            return str(files[index][0]) if isinstance(files[index], tuple) else None
    return None


def _has_default_loading(folder: Any) -> bool:
    is_plain = folder.loader is sys.modules["torchvision.datasets.folder"].default_loader
    return is_plain and folder.transform is None and folder.target_transform is None


def _copy(record: Any) -> Any:
    """Copy a record: its source may reuse a buffer or an open file for the next one."""
    record = dict(record) if isinstance(record, Mapping) else record
    return map_leaves(_copy_leaf, list(record) if isinstance(record, tuple) else record)


def _copy_leaf(value: Any) -> Any:
    if isinstance(value, str | bytes | int | float | Path):  # These are immutable.
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):  # A copy loses `format`, so restore the mode first.
        return restore_sixteen_bits(value).copy()
    return copy_sample(value)
