"""Pairs images with masks by name. All masks may add one suffix, as in `a.jpg` and `a_mask.png`."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from ffcv_bridge.beton.writing.records import (
    JPEG_SUFFIXES,
    Record,
    Source,
    compose_accents,
    fetch,
    has_image_suffix,
)
from ffcv_bridge.beton.writing.sources.files import check_folder, walk_images

_SEPARATOR = re.compile(r"[-_. ]|$")
_LAST_WORD = re.compile(r"[-_. ][a-z][a-z0-9]*$", re.IGNORECASE)


def open_mask_folders(images: Path, masks: Path, suffix: str | None) -> Source:
    """`suffix` ends the name of each mask, with or without the extension."""
    check_folder(images, "Pass the folder of the images.")
    check_folder(masks, "Pass the folder of the masks.")
    is_shared = images.samefile(masks)
    photos = list(walk_images(images, avoiding=None if is_shared else masks))
    files = list(walk_images(masks, avoiding=None if is_shared else images))
    if is_shared and not suffix:
        suffix = _find_shared_suffix(files, masks)
    stems = {path: stem for path in files if (stem := _remove_suffix(path, suffix)) is not None}
    if is_shared:
        photos = [path for path in photos if masks / path.relative_to(images) not in stems]
    image_ending, mask_ending = _match_endings(list(map(_get_stem, photos)), stems.values(), masks)
    by_stem = defaultdict[str, dict[Path, list[Path]]](dict)
    for path, stem in stems.items():
        by_stem[stem].setdefault(path.parent.relative_to(masks), []).append(path)
    stem_counts = Counter(map(_get_stem, photos))

    def read(photo: Path) -> Record:
        stem = _get_stem(photo).removesuffix(image_ending) + mask_ending
        folder = photo.parent.relative_to(images)
        places = by_stem.get(stem, {})
        found = places.get(folder)
        if not found and stem_counts[_get_stem(photo)] == 1:  # One side may have no subfolders.
            found = [
                path for place in places if Path() in (place, folder) for path in places[place]
            ]
        if not found:
            raise FileNotFoundError(f"there is no mask {masks / folder / stem}{suffix or ''}")
        if len(found) > 1:
            raise ValueError(f"its name fits both {found[0]} and {found[1]}")
        return {"image": photo, "mask": found[0]}

    notes = []
    if len(stems) > len(photos):
        notes.append(f"There are {len(stems):,} masks for {len(photos):,} images in {images}.")
    return Source((fetch(str(path), read, path) for path in photos), len(photos), warnings=notes)


def _get_stem(path: Path) -> str:
    return compose_accents(path.stem)


def _remove_suffix(path: Path, suffix: str | None) -> str | None:
    """Return a mask's stem without the suffix, or None for a file that lacks it."""
    if not suffix:
        return _get_stem(path)
    name = compose_accents(path.name) if has_image_suffix(f"_{suffix}") else _get_stem(path)
    return name.removesuffix(suffix) if name.endswith(suffix) else None


def _count_endings(names: Iterable[str], stems: Collection[str], is_added: bool) -> Counter[str]:
    """Count what each name adds to the longest stem that it starts with."""
    endings = Counter[str]()
    for name in names:
        cuts = [match.start() for match in _SEPARATOR.finditer(name)]
        for cut in reversed(cuts[:-1] if is_added else cuts):
            if name[:cut] in stems:
                endings[name[cut:]] += 1
                break
    return endings


def _find_shared_suffix(files: list[Path], folder: Path) -> str:
    """Return what tells masks from the images that they lie beside."""
    stems = list(map(_get_stem, files))
    endings = _count_endings(stems, set(stems), is_added=True)
    jpegs = {path.with_suffix("") for path in files if path.suffix.lower() in JPEG_SUFFIXES}
    endings.update(
        file.suffix for file in files if file.suffix == ".png" and file.with_suffix("") in jpegs
    )
    most = max(endings.values(), default=0)
    return _choose([ending for ending, count in endings.items() if count == most], folder)


def _match_endings(images: list[str], masks: Collection[str], folder: Path) -> tuple[str, str]:
    """Return what ends all images' stems and what replaces it, as in Cityscapes."""
    endings = _count_endings(masks, set(images), is_added=False)
    word = _LAST_WORD.search(images[0]) if images and not endings else None
    image_ending = word[0] if word else ""
    if word:
        stems = {stem.removesuffix(image_ending) for stem in images}
        endings = _count_endings(masks, stems, is_added=False)
    return image_ending, "" if "" in endings else _choose(endings, folder)


def _choose(endings: Collection[str], folder: Path) -> str:
    if len(endings) == 1:
        return next(iter(endings))
    if not endings:
        raise ValueError(
            f"No file in {folder} is named like an image's mask. Check the folder, or say how "
            "the masks' names end with --mask-suffix."
        )
    raise ValueError(
        f"The masks in {folder} have several suffixes: {', '.join(sorted(endings)[:8])}. Choose "
        "one with --mask-suffix."
    )
