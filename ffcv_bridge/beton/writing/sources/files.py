"""Lists a folder's images, and finds those that a table or a JSON file names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ffcv_bridge.beton.writing.records import RecordError, compose_accents, has_image_suffix
from ffcv_bridge.beton.writing.splits import SPLIT_NAME
from ffcv_bridge.utils.caching import cached_property

_JUNK_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")
_FROM_ELSEWHERE = re.compile(r"/|~|\.\./|\w+:/")

_Parts = tuple[str, ...]
_Folder = tuple[Path, _Parts]  # With its path from the root.


def check_folder(path: Path, remedy: str) -> None:
    if not path.is_dir():
        raise ValueError(f"{path} is not a folder. {remedy}")


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the subfolders and of the images, leaving out hidden ones."""
    folders = []
    images = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
                continue
            if os.path.isdir(entry):
                folders.append(entry.name)
            elif has_image_suffix(entry.name):
                images.append(entry.name)
    return sorted(folders), sorted(images)


def walk_images(top: Path, avoiding: Path | None = None) -> Iterator[Path]:
    """Yield image paths in `ImageFolder`'s order, which sorts folders by their full path."""
    for folder in sorted(_list_folders(top, {avoiding.resolve()} if avoiding else set()), key=str):
        yield from (folder / name for name in list_folder(folder)[1])


def _list_folders(folder: Path, ancestors: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) not in ancestors:  # Otherwise it is a symlink cycle.
        yield folder
        for name in list_folder(folder)[0]:
            yield from _list_folders(folder / name, ancestors | {real})


class ImageFinder:
    """Finds the one image under `root` that a listed name means.

    The name may lack its folders or its extension, or be a URL or a path on another machine.
    `root` is searched only for a name that does not lead to a file.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[Path, dict[str, list[str]]] = {}
        self._claims: dict[Path, str] = {}  # The listed name that each search found a file for.

    def find(self, listed: str) -> Path:
        if not listed:
            raise FileNotFoundError("the name of its image is empty")
        listed = listed.replace("\\", "/")
        if os.path.isfile(path := self._root / listed):
            return path
        nearby = [path.parent / name for name in self._list(path.parent, _to_key(path.name))]
        found = nearby or list(islice(self._search(listed), 2))
        if not found:
            raise FileNotFoundError(f"there is no image {listed} in {self._root}")
        if len(found) > 1:
            raise ValueError(
                f"{listed} fits both {found[0]} and {found[1]}. List more of the path, or name "
                "the right folder with --images"
            )
        if not nearby and (other := self._claims.setdefault(found[0], listed)) != listed:
            raise RecordError(
                f"Both {other} and {listed} fit only {found[0]}, so one of them is missing.",
                remedy="Add the missing file, or list the paths as they are on this machine.",
            )
        return found[0]

    def has(self, value: object) -> bool:
        """Whether the value is the name of an image, or of several."""
        if not isinstance(value, str) or not value:
            return False
        listed = value.replace("\\", "/")
        return os.path.isfile(self._root / listed) or any(self._search(listed))

    def _search(self, listed: str) -> Iterator[Path]:
        is_from_elsewhere = _FROM_ELSEWHERE.match(listed)
        path = Path(unquote(urlsplit(listed).path) if "://" in listed else listed)
        key = _to_key(path.name)
        parts = _list_parts(path.parent)
        by_ending, by_key = self._index
        # If the listed folder is here too, a file of that name in another folder is another image.
        ending = next(tail for tail in _list_endings(parts) if tail in by_ending)
        unmatched = parts[: len(parts) - len(ending)]
        may_be_renamed = is_from_elsewhere and not SPLIT_NAME.fullmatch("".join(unmatched[-1:]))
        for folder, local in min(by_ending[ending], by_key.get(key, []), key=len):
            is_whole = not unmatched or local == ending
            if local[len(local) - len(ending) :] == ending and (is_whole or may_be_renamed):
                yield from (folder / name for name in self._list(folder, key))

    def _list(self, folder: Path, key: str) -> list[str]:
        return self._read_listing(folder).get(key, [])

    def _read_listing(self, folder: Path) -> dict[str, list[str]]:
        """Return a folder's images by their names, with and without the extension."""
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            for name in list_folder(folder)[1] if os.path.isdir(folder) else ():
                for key in (_to_key(name), compose_accents(os.path.splitext(name)[0])):
                    listing.setdefault(key, []).append(name)
        return self._listings[folder]

    @cached_property
    def _index(self) -> tuple[dict[_Parts, list[_Folder]], dict[str, list[_Folder]]]:
        """The folders, by each ending of their path from `root` and by their images' names."""
        by_ending = defaultdict(list)
        by_key = defaultdict(list)
        for folder in _list_folders(self._root, set()):
            entry = folder, _list_parts(folder.relative_to(self._root))
            for ending in _list_endings(entry[1]):
                by_ending[ending].append(entry)
            for key in self._read_listing(folder):
                by_key[key].append(entry)
        return by_ending, by_key


def _to_key(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return compose_accents(stem + suffix.lower() if has_image_suffix(name) else name)


def _list_parts(folder: Path) -> _Parts:
    return tuple(map(compose_accents, folder.parts))


def _list_endings(parts: _Parts) -> Iterator[_Parts]:
    """Yield the longest first, and the empty one last."""
    return (parts[start:] for start in range(len(parts) + 1))
