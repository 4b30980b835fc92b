"""Lists the samples of a folder or a Dataset, without holding them all."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ffcv_bridge.runtime.slots import copy_sample, map_leaves

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
_JUNK_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")


@dataclass(frozen=True)
class Sample:
    name: str
    image: Any  # A file's path, the image itself, or what was raised instead.
    label: Any = 0


@dataclass(frozen=True)
class Source:
    count: int
    classes: list[str] | None
    samples: Iterator[Sample]
    loose: int = 0  # Images beside the class folders, which belong to no class.


def open_source(source: Any) -> Source:
    if isinstance(source, str | os.PathLike):
        return _open_folder(Path(source))
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise ValueError(
            f"Cannot write a {type(source).__name__}. Pass a folder, or a Dataset with a length."
        )
    names = getattr(source, "classes", None)
    classes = list(map(str, names)) if isinstance(names, Iterable) else None
    folder_class = getattr(sys.modules.get("torchvision.datasets"), "ImageFolder", None)
    if type(source) is folder_class and _gives_files_as_they_are(source):
        samples = (Sample(str(path), Path(path), label) for path, label in source.samples)
        return Source(len(source), classes, samples)
    return Source(len(source), classes, (_fetch(source, index) for index in range(len(source))))


def _gives_files_as_they_are(folder: Any) -> bool:
    is_plain = folder.loader is sys.modules["torchvision.datasets.folder"].default_loader
    return is_plain and folder.transform is None and folder.target_transform is None


def _fetch(dataset: Any, index: int) -> Sample:
    name = f"Sample {index}"
    try:  # The Dataset may use the same buffer or open file for its next sample.
        item = dataset[index]
        item = dict(item) if isinstance(item, Mapping) else item
        item = map_leaves(_copy, list(item) if isinstance(item, tuple) else item)
    except Exception as error:
        return Sample(name, error)
    if isinstance(item, Mapping):
        if "image" not in item or ("label" not in item and len(item) > 1):
            raise ValueError(f"{name} has the keys {list(item)}. Name them 'image' and 'label'.")
        return Sample(name, item["image"], item.get("label", 0))
    if not isinstance(item, list):
        return Sample(name, item)
    if len(item) not in (1, 2):
        raise ValueError(f"{name} has {len(item)} parts. Use FFCV's DatasetWriter for more fields.")
    return Sample(name, *item)


def _copy(value: Any) -> Any:
    return value.copy() if isinstance(value, Image.Image) else copy_sample(value)


def _open_folder(root: Path) -> Source:
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder. Name one that has a folder for each class.")
    classes, loose = _scan(root)

    def list_samples() -> Iterator[Sample]:
        for label, name in enumerate(classes):
            for path in _walk(root / name, {root.resolve()}):
                yield Sample(str(path), path, label)

    if count := sum(1 for _ in list_samples()):
        return Source(count, classes, list_samples(), len(loose))
    if not loose:
        raise ValueError(f"There is no image in {root}. Name a folder with one for each class.")
    samples = (Sample(str(root / name), root / name) for name in loose)
    return Source(len(loose), [root.resolve().name], samples)


def _scan(folder: Path) -> tuple[list[str], list[str]]:
    """Return the names of the folders and of the images that are not hidden, sorted."""
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
                continue
            if os.path.isdir(entry):
                folders.append(entry.name)
            elif os.path.splitext(entry.name)[1].lower() in _SUFFIXES:
                images.append(entry.name)
    return sorted(folders), sorted(images)


def _walk(top: Path, above: set[Path]) -> Iterator[Path]:
    """In `ImageFolder`'s order, which is by the folder's whole path."""
    for folder in sorted(_list_folders(top, above), key=str):
        yield from (folder / name for name in _scan(folder)[1])


def _list_folders(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # Or it is a link that leads in a circle.
        yield folder
        for name in _scan(folder)[0]:
            yield from _list_folders(folder / name, above | {real})
