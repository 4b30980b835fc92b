"""Opens the source that `ffcv-bridge write` names, and rejects options that do not apply to it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ffcv_bridge.beton.reading.classes import find_classes_file
from ffcv_bridge.beton.writing.numbering import check_classes
from ffcv_bridge.beton.writing.records import SHARD_SUFFIXES, Source
from ffcv_bridge.beton.writing.sources import open_source
from ffcv_bridge.beton.writing.sources.coco import open_coco
from ffcv_bridge.beton.writing.sources.files import ImageFinder, check_folder
from ffcv_bridge.beton.writing.sources.masks import open_mask_folders
from ffcv_bridge.beton.writing.sources.members import load_json
from ffcv_bridge.beton.writing.sources.metadata import read_list
from ffcv_bridge.beton.writing.sources.shards import open_shards
from ffcv_bridge.beton.writing.sources.table import TableOptions, open_table


class SourceOptions(NamedTuple):
    """The command's options that only some sources take."""

    masks: Path | None
    mask_suffix: str | None
    images: Path | None
    image_column: str | None
    label_column: list[str] | None
    label_separator: str | None

    def check(self, source: str, *allowed: str) -> None:
        for name, value in self._asdict().items():
            if value and name not in allowed:
                raise ValueError(f"--{name.replace('_', '-')} is not for {source}. Leave it out.")


def load_classes(path: Path) -> list[str]:
    """Return the names in a JSON file, or those of a dataset."""
    file = find_classes_file(path) if path.suffix in (".beton", ".ffcv") else path
    try:
        return check_classes(load_json(file.read_bytes()))
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(
            f"There is no JSON list of class names in {file}. Pass --classes a .beton file that "
            'has class names, or a file that holds a list such as ["cat", "dog"].'
        ) from error


def open_paths(
    paths: list[Path], options: SourceOptions, fields: Sequence[str] | None, classes: Sequence[str]
) -> Source:
    if missing := [path for path in paths if not path.exists()]:
        raise ValueError(f"There is no file or folder {missing[0]}. Check the path.")
    if all(path.is_file() and path.name.lower().endswith(SHARD_SUFFIXES) for path in paths):
        options.check("tar shards", "image_column")
        return open_shards(paths, fields, options.image_column)
    if len(paths) > 1:
        raise ValueError("Only .tar shards can be combined. Pass one source, then the .beton file.")
    (path,) = paths
    if path.is_dir() and options.masks:
        options.check("images with masks", "masks", "mask_suffix")
        return open_mask_folders(path, options.masks, options.mask_suffix)
    if path.is_dir():
        options.check("a folder without --masks")
        return open_source(path, fields)
    check_folder(folder := options.images or path.parent, "Pass the images' folder to --images.")
    images = ImageFinder(folder)
    if path.suffix.lower() == ".json":
        options.check("COCO annotations", "images", "masks")
        return open_coco(path, images, options.masks)
    if path.suffix.lower() == ".jsonl":
        options.check("JSON Lines", "images")
        return Source(read_list(path, images))
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise ValueError(
            f"Cannot read {path}. Pass a folder, or a .csv, .json, .jsonl or .tar file."
        )
    options.check("a table", *set(options._fields) - {"mask_suffix"})
    check_folder(options.masks or folder, "Pass the masks' folder to --masks.")
    table = TableOptions(
        images,
        ImageFinder(options.masks) if options.masks else images,
        options.image_column or "image",
        options.label_column or (["label"] if fields is None or "label" in fields else []),
        options.label_separator,
        fields,
        classes,
    )
    return open_table(path, table)
