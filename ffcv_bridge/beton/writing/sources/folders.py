"""Lists the images of class folders lazily, with their classes and any captions beside them."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from ffcv_bridge.beton.writing.records import (
    SHARD_SUFFIXES,
    Record,
    Source,
    Split,
    check_regular_file,
    compose_accents,
    fetch,
    mark_skippable,
    refuse,
)
from ffcv_bridge.beton.writing.sources.files import check_folder, list_folder, walk_images
from ffcv_bridge.beton.writing.sources.members import parse_member
from ffcv_bridge.beton.writing.splits import SPLIT_NAME, find_train_sibling
from ffcv_bridge.utils.errors import Error

_SIDECARS = {"caption": "txt", "json": "json"}
_SURVEYED_IMAGES = 16
_MASK_FOLDERS = {"annotations", "labels", "masks"}
_CONFIRMING = "If these are classes after all, list them with {classes}."


def open_class_folders(root: Path, fields: Sequence[str] | None) -> Source:
    check_folder(root, "Pass one that has a subfolder for each class.")
    classes, loose = list_folder(root)

    def list_images() -> Iterator[tuple[Path, int]]:
        for label, name in enumerate(classes):
            yield from ((path, label) for path in walk_images(root / name, avoiding=root))

    count = sum(1 for _ in list_images())
    has_classes = count > 0
    if has_classes:
        images = list_images()
        remedy = "Move it into one, or pass {skip} to leave such images out."
        paths = (root / name for name in loose)
        strays = [mark_skippable(path, f"{path} is in no class folder.", remedy) for path in paths]
    elif loose:
        images = ((root / name, 0) for name in loose)
        count = len(loose)
        classes = [root.resolve().name]
        strays = []
    else:
        raise _refuse_empty(root)
    head = list(islice(images, _SURVEYED_IMAGES))
    sidecars = _find_sidecars([path for path, _ in head], fields)
    is_labelled = has_classes or not sidecars or "label" in (fields or ())

    def read(path: Path, label: int) -> Record:
        record: Record = {"image": path}
        if is_labelled:
            record["label"] = label
        for name, kind in sidecars.items():
            check_regular_file(file := path.with_suffix(f".{kind}"))
            record[name] = parse_member(kind, file.read_bytes())
        return record

    samples = (fetch(str(path), read, path, label) for path, label in chain(head, images))
    return Source(
        chain(strays, samples),
        count + len(strays),
        classes if is_labelled else None,
        train_split=find_train_folder(root),
        class_error=_doubt_images(head) or (doubt_classes(classes) if has_classes else None),
        drops_alpha=True,
    )


def find_train_folder(root: Path) -> Split | None:
    train = find_train_sibling(root)
    return Split(train, list_folder(train)[0]) if train and train.is_dir() else None


def doubt_classes(classes: list[str]) -> Error | None:
    """Return an error if the folders are probably not classes. "train" may well be one class."""
    splits = [name for name in classes if SPLIT_NAME.fullmatch(name.rstrip("0123456789"))]
    if splits and 2 * len(splits) >= len(classes) and (len(splits) > 1 or len(classes) == 1):
        return refuse(
            f"The class folders {', '.join(splits)} look like splits.",
            f"Write each split's folder to a file of its own. {_CONFIRMING}",
        )
    names = set(map(str.lower, classes))
    if "images" in names and (masks := names & _MASK_FOLDERS):
        return refuse(
            f"The class folders images and {min(masks)} look like images and their annotations.",
            f"Write the images' folder, with --masks for any masks. {_CONFIRMING}",
        )
    for name, count in Counter(map(compose_accents, classes)).items():
        if count > 1:
            return refuse(
                f"{count} class folders are named {name!r}, with composed and decomposed accents "
                "(NFC and NFD).",
                f"Merge the folders. {_CONFIRMING}",
            )
    return None


def _doubt_images(images: list[tuple[Path, int]]) -> Error | None:
    stems = {path.with_suffix("") for path, _ in images}
    for path, _ in images:
        stem = path.stem[: -len("_mask")]
        if path.stem.lower().endswith("mask") and path.parent / stem in stems:
            return refuse(
                f"{path} looks like the mask of the image beside it.",
                "Pair them by passing this folder to --masks too. To store every file as an image, "
                "list the classes with {classes}.",
            )
    return None


def _refuse_empty(root: Path) -> ValueError:
    for suffix in SHARD_SUFFIXES:
        if any(root.glob(f"*{suffix}")):
            return ValueError(
                f"There is no image in {root}, but there are tar files. Name them all, as in "
                f"`ffcv-bridge write {root}/*{suffix} OUT.beton`."
            )
    return ValueError(f"There is no image in {root}. Pass a folder with a subfolder per class.")


def _find_sidecars(images: list[Path], fields: Sequence[str] | None) -> dict[str, str]:
    """Return the field and extension of each kind of file that most of the images have."""
    return {
        name: kind
        for name, kind in _SIDECARS.items()
        if (fields is None or name in fields)
        and 2 * sum(os.path.isfile(path.with_suffix(f".{kind}")) for path in images) > len(images)
    }
