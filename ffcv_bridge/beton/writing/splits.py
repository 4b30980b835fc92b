"""Keeps the class numbers of a dataset's splits in agreement, although one may lack a class."""

import re
import warnings
from pathlib import Path

from ffcv_bridge.beton.reading.classes import read_classes
from ffcv_bridge.beton.writing.records import Split, normalize_class, refuse

SPLIT_NAME = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|holdout)(?![a-z])", re.IGNORECASE
)


def find_train_sibling(path: Path) -> Path | None:
    """Return `train.csv` for `val.csv`, or `train/images` for `test/images`, if it exists."""
    if _is_train(path):
        return None
    return next(filter(_is_train, _list_siblings(path)), None)


def match_splits(own: list[str], path: Path, train: Split | None, is_ordered: bool) -> list[str]:
    """Return the classes for the dataset at `path`: its `own`, or another split's and the rest.

    That split is a dataset beside `path`, or else `train`. If the source `is_ordered`, which means
    that it numbers its classes itself, a training split keeps those numbers.
    """
    written = [Split(other, read_classes(other) or []) for other in _list_siblings(path)]
    splits = [*written, train] if train else written
    numbers = {normalize_class(name): number for number, name in enumerate(own)}
    for split in sorted(splits, key=lambda split: not _is_train(split.path)):
        theirs = {normalize_class(name): number for number, name in enumerate(split.classes)}
        shared = numbers.keys() & theirs.keys()
        if not shared:
            continue
        is_shifted = any(numbers[name] != theirs[name] for name in shared)
        if _is_train(path) and not is_shifted:
            continue
        if _is_train(path) and is_ordered and split in written:
            raise refuse(
                f"{split.path} numbers its classes differently than {path} would.",
                "Delete it and write it after this split, or name the classes with {classes}.",
            )
        classes = [*split.classes, *(name for name in own if normalize_class(name) not in theirs)]
        if classes != own:
            warnings.warn(
                f"The classes are numbered as in {split.path}. Of its {len(theirs):,} classes, "
                f"{len(shared):,} are in this split, and {len(numbers) - len(shared):,} others "
                "follow them.",
                stacklevel=1,
            )
        return classes
    return own


def _find_split_part(path: Path) -> Path | None:
    """Return the path or its folder, whichever is named for a split."""
    return next((part for part in (path, path.parent) if SPLIT_NAME.search(part.name)), None)


def _is_train(path: Path) -> bool:
    part = _find_split_part(path.absolute())
    names = SPLIT_NAME.finditer(part.name if part else "")
    return any(name[0].lower().startswith("train") for name in names)


def _list_siblings(path: Path) -> list[Path]:
    """Return the paths that differ only in the split's name, and then that of a plain `train`."""
    path = path.absolute()
    if (part := _find_split_part(path)) is None:
        return []
    pattern = SPLIT_NAME.sub("*", part.name)
    alike = (other for other in part.parent.glob("*") if SPLIT_NAME.sub("*", other.name) == pattern)
    others = [*sorted(alike), part.with_stem("train")]
    siblings = dict.fromkeys(other / path.relative_to(part) for other in others if other != part)
    return [sibling for sibling in siblings if sibling.exists()]
