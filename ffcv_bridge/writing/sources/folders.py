"""Lists the images of a folder lazily, with their classes or their masks."""

import errno
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from ffcv_bridge.writing.records import (
    IMAGE_SUFFIXES,
    SHARD_SUFFIXES,
    Sample,
    Source,
    compose_accents,
    fetch,
    has_image_suffix,
)

_JUNK_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")
_SPLITS = {"train", "val", "valid", "validation", "test"}


def open_class_folders(root: Path) -> Source:
    check_folder(root, "Pass one that has a subfolder for each class.")
    special_files: set[str] = set()
    classes, loose = _scan(root, special_files)

    def list_samples() -> Iterator[Sample]:
        for label, name in enumerate(classes):
            for path in _walk(root / name, {root.resolve()}, special_files):
                yield Sample(str(path), {"image": path, "label": label})

    if count := sum(1 for _ in list_samples()):
        notes = [*describe_special_files(special_files), *describe_splits(classes)]
        notes += _describe_lookalikes(classes)
        if loose:
            notes.append(f"{len(loose)} images in {root} are in no class folder, and are left out.")
        return Source(list_samples(), count, classes, notes)
    if not loose:
        if shard := next((it for it in SHARD_SUFFIXES if any(root.glob(f"*{it}"))), None):
            raise ValueError(
                f"There is no image in {root}, but there are tar files. Name them all, as in "
                f"`ffcv-bridge write {root}/*{shard} OUT.beton`."
            )
        raise ValueError(f"There is no image in {root}. Pass a folder with a subfolder per class.")
    samples = (Sample(str(root / name), {"image": root / name, "label": 0}) for name in loose)
    return Source(samples, len(loose), [root.resolve().name], describe_special_files(special_files))


def open_mask_folders(images: Path, masks: Path) -> Source:
    """Pair each image with the mask that has the same relative path, apart from its extension."""
    check_folder(images, "Pass the folder of the images.")
    check_folder(masks, "Pass the folder of the masks.")
    if masks.resolve().is_relative_to(images.resolve()):
        raise ValueError(f"The masks in {masks} would be taken for images. Move them elsewhere.")
    special_files: set[str] = set()

    def read(path: Path) -> dict[str, Path]:
        return {"image": path, "mask": find_image(masks / path.relative_to(images).with_suffix(""))}

    count, mask_count = (sum(1 for _ in _walk(it, set(), special_files)) for it in (images, masks))
    notes = describe_special_files(special_files)
    if mask_count > count:
        notes.append(
            f"There are {mask_count:,} masks for {count:,} images. The others are left out."
        )
    samples = (fetch(str(path), read, path) for path in _walk(images, set(), set()))
    return Source(samples, count, warnings=notes)


def check_folder(path: Path, remedy: str) -> None:
    if not path.is_dir():
        raise ValueError(f"{path} is not a folder. {remedy}")


def find_image(stem: Path) -> Path:
    """Return the one image file whose path is `stem` and an extension."""
    spellings = ((f"{stem}{it}", f"{stem}{it.upper()}") for it in sorted(IMAGE_SUFFIXES))
    found = [path for each in spellings if (path := next(filter(os.path.isfile, each), None))]
    if not found:
        raise FileNotFoundError(f"there is no {stem} with an image's extension")
    if len(found) > 1:
        raise ValueError(f"its name fits both {found[0]} and {found[1]}")
    return Path(found[0])


def describe_splits(classes: list[str]) -> list[str]:
    """Return a warning if the class folders look like splits. "train" may well be one class."""
    splits = [name for name in classes if name.lower() in _SPLITS]
    if not splits or len(splits) == 1 < len(classes):
        return []
    return [
        f"The class folders {', '.join(splits)} look like splits, but are stored as classes. "
        "Write each split's folder to a file of its own."
    ]


def _describe_lookalikes(classes: list[str]) -> list[str]:
    return [
        f"{count} class folders are named {name!r}, with composed and decomposed accents (NFC and "
        "NFD), and are stored as separate classes. If they are one class, merge the folders."
        for name, count in Counter(map(compose_accents, classes)).items()
        if count > 1
    ]


def describe_special_files(paths: Collection[str]) -> list[str]:
    """Return a warning, if there are any."""
    if not paths:
        return []
    return [
        "Names that are not regular files (pipes, sockets, devices or broken links) are left "
        f"out: {len(paths):,}, such as {min(paths)}."
    ]


def is_special(path: str) -> bool:
    """Whether this is a pipe, a socket, a device or a broken link. Reading a pipe would hang."""
    try:
        return stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    except OSError as error:  # Any other failure is reported when the file is read.
        return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) and os.path.islink(path)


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
            elif has_image_suffix(entry.name):
                if entry.is_file(follow_symlinks=False) or not is_special(entry.path):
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
