"""Lists the samples of a folder or a Dataset lazily, for `write`."""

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
    image: Any  # A file's path, the image itself, or the exception that fetching it raised.
    label: Any = 0


@dataclass(frozen=True)
class Source:
    count: int
    classes: list[str] | None
    samples: Iterator[Sample]
    loose: int = 0  # The number of images outside any class folder.
    special_files: set[str] = field(default_factory=set)  # Special files with image suffixes.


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
    if type(source) is _get_torchvision_class("ImageFolder") and _has_default_loading(source):
        files = (source.samples[index] for index in indices)
        samples = (Sample(str(path), Path(path), label) for path, label in files)
    else:
        samples = (_fetch(source, index) for index in indices)
    return Source(len(source) - len(special), classes, samples, special_files=set(special.values()))


def _get_torchvision_class(name: str) -> Any:
    return getattr(sys.modules.get("torchvision.datasets"), name, None)


def _find_path(dataset: Any, index: int) -> str | None:
    """Return the path that `dataset[index]` would open, or None if that is unknown."""
    method = type(dataset).__getitem__
    if method is Subset.__getitem__:
        return _find_path(dataset.dataset, dataset.indices[index])
    if method is ConcatDataset.__getitem__ and 0 <= index < len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return _find_path(dataset.datasets[part], index - start)
    if isinstance(dataset, _get_torchvision_class("DatasetFolder") or ()):
        files = getattr(dataset, "samples", None)  # A subclass may store them differently.
        if isinstance(files, list) and 0 <= index < len(files) == len(dataset):
            return str(files[index][0]) if isinstance(files[index], tuple) else None
    return None


def _is_special(path: str) -> bool:
    """Whether this is a pipe, a socket, a device or a broken link. Reading a pipe would hang."""
    try:
        return stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    except OSError as error:  # Any other failure is reported when the file is read.
        return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) and os.path.islink(path)


def _has_default_loading(folder: Any) -> bool:
    is_plain = folder.loader is sys.modules["torchvision.datasets.folder"].default_loader
    return is_plain and folder.transform is None and folder.target_transform is None


def _fetch(dataset: Any, index: int) -> Sample:
    name = f"Sample {index}"
    try:  # Copy the item: the Dataset may reuse its buffer or open file for the next sample.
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
    if isinstance(value, Image.Image):  # A copy loses `format`, so restore the mode first.
        return restore_sixteen_bits(value).copy()
    return copy_sample(value)


def _open_folder(root: Path) -> Source:
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder. Pass one that has a subfolder for each class.")
    special_files: set[str] = set()
    classes, loose = _scan(root, special_files)

    def list_samples() -> Iterator[Sample]:
        for label, name in enumerate(classes):
            for path in _walk(root / name, {root.resolve()}, special_files):
                yield Sample(str(path), path, label)

    if count := sum(1 for _ in list_samples()):
        return Source(count, classes, list_samples(), len(loose), special_files)
    if not loose:
        raise ValueError(f"There is no image in {root}. Pass a folder with a subfolder per class.")
    samples = (Sample(str(root / name), root / name) for name in loose)
    return Source(len(loose), [root.resolve().name], samples, special_files=special_files)


def _scan(folder: Path, special_files: set[str]) -> tuple[list[str], list[str]]:
    """Return the sorted names of the subfolders and of the images, leaving out hidden ones.

    The paths of special files that have an image suffix are added to `special_files`.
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
                    special_files.add(entry.path)
    return sorted(folders), sorted(images)


def _walk(top: Path, ancestors: set[Path], special_files: set[str]) -> Iterator[Path]:
    """Yield image paths in `ImageFolder`'s order, which sorts folders by their full path."""
    for folder in sorted(_list_folders(top, ancestors), key=str):
        yield from (folder / name for name in _scan(folder, special_files)[1])


def _list_folders(folder: Path, ancestors: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) not in ancestors:  # Otherwise it is a symlink cycle.
        yield folder
        for name in _scan(folder, set())[0]:
            yield from _list_folders(folder / name, ancestors | {real})
