"""Reads COCO's JSON, with the order and the targets of torchvision's `CocoDetection`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ffcv_bridge.beton.writing.records import Record, Sample, Source, Unreadable, fetch
from ffcv_bridge.beton.writing.sources.files import ImageFinder, check_folder
from ffcv_bridge.beton.writing.sources.members import load_json
from ffcv_bridge.utils.errors import describe_exception

_MAX_CATEGORY_ID = 1_000_000
_UNANNOTATED_KEYS = {"categories", "images", "info", "licenses", "type"}  # As in the test sets.

_Entry = dict[str, Any]  # A JSON object.


def open_coco(path: Path, images: ImageFinder, masks: Path | None) -> Source:
    """`masks` is the folder of panoptic masks, if that is not named like the file."""
    try:
        coco = load_json(path.read_bytes())
        if not isinstance(coco, dict):
            raise TypeError(f"it holds a {type(coco).__name__}")
        entries = sorted(_get_list(coco, "images"), key=lambda entry: entry["id"])
        files = [entry.get("file_name") or entry.get("coco_url", "") for entry in entries]
        if not all(file and isinstance(file, str) for file in files):
            raise KeyError("file_name")
        targets, notes = _group_annotations(coco, entries, path)
        categories = _get_list(coco, "categories", [])
        names = {category["id"]: str(category["name"]) for category in categories}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not in COCO's format: {describe_exception(error)}. It needs a list of "
            "'images' that each have an 'id' and a 'file_name', and a list of 'annotations' that "
            "each have an 'image_id'."
        ) from error
    is_panoptic = any("segments_info" in note for target in targets.values() for note in target)
    if is_panoptic:
        masks = masks or path.with_suffix("")
        check_folder(masks, f"{path} is panoptic, so pass the folder of its PNG files to --masks.")
    elif masks:
        raise ValueError(f"--masks is for panoptic annotations, unlike {path}. Leave it out.")
    mask_finder = ImageFinder(masks) if masks else None

    def read(entry: _Entry, file: str) -> Record:
        target = targets[_to_key(entry["id"])]
        record = entry | {"image": images.find(file), "target": target, "image_id": entry["id"]}
        if not mask_finder:
            return record
        if len(target) != 1:
            raise ValueError(f"it has {len(target)} panoptic annotations, not one")
        mask = mask_finder.find(target[0]["file_name"])
        return record | {"mask": mask, "target": target[0]["segments_info"]}

    def make_sample(entry: _Entry, file: str) -> Sample | Unreadable:
        sample = fetch(f"Image {entry['id']!r} of {path}", read, entry, file)
        sides = str(entry.get("width")), str(entry.get("height"))
        size = tuple(int(float(side)) for side in sides if side.replace(".", "", 1).isdecimal())
        if isinstance(sample, Sample) and len(size) == 2 and all(size):
            return replace(sample, stated_size=size)
        return sample

    classes = None
    if not all(isinstance(key, int) and 0 <= key <= _MAX_CATEGORY_ID for key in names):
        notes.append(
            f"There is no list of class names, as not all category ids in {path} are whole "
            f"numbers from 0 to {_MAX_CATEGORY_ID:,}. The annotations keep their ids."
        )
    elif names:  # As in torchvision's weights, a name's position is its category id.
        classes = [names.get(key, "N/A") for key in range(max(names) + 1)]
    return Source(
        map(make_sample, entries, files),
        len(entries),
        classes,
        notes,
        ("image", "mask", "target") if is_panoptic else ("image", "target"),
        class_field="target",
        has_fixed_numbers=True,
        drops_alpha=True,
    )


def _to_key(image_id: object) -> str:
    """Some programs write one id as 1, "1" and 1.0."""
    return str(image_id).removesuffix(".0")


def _get_list(coco: _Entry, key: str, default: list[_Entry] | None = None) -> list[_Entry]:
    if (entries := coco.get(key, default)) is None:
        raise ValueError(f"it has no {key!r}, only {list(coco)!r:.200}")
    if not isinstance(entries, list):
        raise TypeError(f"its {key!r} is a {type(entries).__name__}, not a list")
    if not all(isinstance(entry, dict) for entry in entries):
        raise TypeError(f"not all of its {key!r} are objects")
    return entries


def _group_annotations(
    coco: _Entry, images: list[_Entry], path: Path
) -> tuple[dict[str, list[_Entry]], list[str]]:
    """Return the annotations by image id, and any warning."""
    targets: dict[str, list[_Entry]] = {}
    for image in images:
        if _to_key(image["id"]) in targets:
            raise ValueError(f"two images have the id {image['id']!r}")
        targets[_to_key(image["id"])] = []
    values = (value for image in images for value in image.values())
    is_unannotated = coco.keys() <= _UNANNOTATED_KEYS and not any(
        isinstance(value, list | dict) and value for value in values
    )
    annotations = _get_list(coco, "annotations", [] if is_unannotated else None)
    strays: list[_Entry] = []
    for annotation in annotations:
        targets.get(_to_key(annotation["image_id"]), strays).append(annotation)
    if not strays:
        return targets, []
    if len(strays) == len(annotations):
        raise ValueError(f"no 'image_id' is an image's 'id', such as {strays[0]['image_id']!r}")
    return targets, [
        f"Annotations of images that {path} does not list are left out: {len(strays):,}, "
        f"such as one of image {strays[0]['image_id']!r}."
    ]
