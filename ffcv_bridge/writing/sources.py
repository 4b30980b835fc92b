"""Lists the samples of a folder or a Dataset, without holding them all."""

import bisect
import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from ffcv_bridge.dataset.images import restore_sixteen_bits
from ffcv_bridge.trees import copy_sample, map_leaves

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
    passed_over: set[str] = field(default_factory=set)  # Named like images, but no regular files.


def open_source(source: Any) -> Source:
    if isinstance(source, str | os.PathLike):
        return _open_folder(Path(source))
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise ValueError(
            f"Cannot write a {type(source).__name__}. Pass a folder, or a Dataset with a length."
        )
    names = getattr(source, "classes", None)
    classes = list(map(str, names)) if isinstance(names, Iterable) else None
    paths = ((index, _find_path(source, index)) for index in range(len(source)))
    special = {index: path for index, path in paths if path and _is_special(path)}
    indices = (index for index in range(len(source)) if index not in special)
    if type(source) is _get_torchvision_class("ImageFolder") and _gives_files_as_they_are(source):
        files = (source.samples[index] for index in indices)
        samples = (Sample(str(path), Path(path), label) for path, label in files)
    else:
        samples = (_fetch(source, index) for index in indices)
    return Source(len(source) - len(special), classes, samples, passed_over=set(special.values()))


def _get_torchvision_class(name: str) -> Any:
    return getattr(sys.modules.get("torchvision.datasets"), name, None)


def _find_path(dataset: Any, index: int) -> str | None:
    """Return the file that `dataset[index]` would open, where that is known."""
    method = type(dataset).__getitem__
    if method is Subset.__getitem__:
        return _find_path(dataset.dataset, dataset.indices[index])
    if method is ConcatDataset.__getitem__ and 0 <= index < len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return _find_path(dataset.datasets[part], index - start)
    if isinstance(dataset, _get_torchvision_class("DatasetFolder") or ()):
        files = getattr(dataset, "samples", None)  # A subclass may keep them in its own way.
        if isinstance(files, list) and 0 <= index < len(files) == len(dataset):
            return str(files[index][0]) if isinstance(files[index], tuple) else None
    return None


def _is_special(path: str) -> bool:
    """Whether this is a pipe, a socket, a device or a broken link. Reading a pipe would hang."""
    try:
        return stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    except OSError as error:  # Any other failure is reported when the file is read.
        return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) and os.path.islink(path)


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
    if isinstance(value, Image.Image):  # A copy no longer tells the format of its file.
        return restore_sixteen_bits(value).copy()
    return copy_sample(value)


def _open_folder(root: Path) -> Source:
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder. Name one that has a folder for each class.")
    passed_over: set[str] = set()
    classes, loose = _scan(root, passed_over)

    def list_samples() -> Iterator[Sample]:
        for label, name in enumerate(classes):
            for path in _walk(root / name, {root.resolve()}, passed_over):
                yield Sample(str(path), path, label)

    if count := sum(1 for _ in list_samples()):
        return Source(count, classes, list_samples(), len(loose), passed_over)
    if not loose:
        raise ValueError(f"There is no image in {root}. Name a folder with one for each class.")
    samples = (Sample(str(root / name), root / name) for name in loose)
    return Source(len(loose), [root.resolve().name], samples, passed_over=passed_over)


def _scan(folder: Path, passed_over: set[str]) -> tuple[list[str], list[str]]:
    """Return the names of the folders and of the images that are not hidden, sorted.

    The paths of special files that are named like images are added to `passed_over`.
    """
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
                continue
            if os.path.isdir(entry):
                folders.append(entry.name)
            elif os.path.splitext(entry.name)[1].lower() in _SUFFIXES:
                if entry.is_file(follow_symlinks=False) or not _is_special(entry.path):
                    images.append(entry.name)
                else:
                    passed_over.add(entry.path)
    return sorted(folders), sorted(images)


def _walk(top: Path, above: set[Path], passed_over: set[str]) -> Iterator[Path]:
    """In `ImageFolder`'s order, which is by the folder's whole path."""
    for folder in sorted(_list_folders(top, above), key=str):
        yield from (folder / name for name in _scan(folder, passed_over)[1])


def _list_folders(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # Or it is a link that leads in a circle.
        yield folder
        for name in _scan(folder, set())[0]:
            yield from _list_folders(folder / name, above | {real})
