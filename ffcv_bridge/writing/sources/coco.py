"""Reads COCO's JSON, with the order and the targets of torchvision's `CocoDetection`."""

import json
from pathlib import Path
from typing import Any

from ffcv_bridge.errors import describe_exception
from ffcv_bridge.writing.records import Sample, Source

_MAX_CATEGORY_ID = 1_000_000


def open_coco(path: Path, images: Path) -> Source:
    try:
        return _read(json.loads(path.read_bytes()), path, images)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not in COCO's format: {describe_exception(error)}. It needs 'images' that "
            "each have an 'id' and a 'file_name', and 'annotations' that each have an 'image_id'."
        ) from error


def _read(coco: dict[str, Any], path: Path, images: Path) -> Source:
    records: dict[Any, dict[str, Any]] = {}
    for image in sorted(coco["images"], key=lambda it: it["id"]):
        if (key := image["id"]) in records:
            raise ValueError(f"two images have the id {key!r}")
        records[key] = {"image": images / image["file_name"], "target": [], "image_id": key}
    strays, notes = list[Any](), []
    for annotation in coco.get("annotations", ()):
        record = records.get(annotation["image_id"])
        (strays if record is None else record["target"]).append(annotation)
    if strays:
        notes.append(
            f"Annotations of images that {path} does not list are left out: {len(strays):,}, "
            f"such as one of image {strays[0]['image_id']!r}."
        )
    names, classes = {it["id"]: str(it["name"]) for it in coco.get("categories", ())}, None
    if not all(isinstance(key, int) and 0 <= key <= _MAX_CATEGORY_ID for key in names):
        notes.append(
            f"The class names are left out, as not all category ids in {path} are whole numbers "
            f"from 0 to {_MAX_CATEGORY_ID:,}."
        )
    elif names:  # As in torchvision's weights, a name's position is its category id.
        classes = [names.get(key, "N/A") for key in range(max(names) + 1)]
    samples = (Sample(f"Image {key!r} of {path}", record) for key, record in records.items())
    return Source(samples, len(records), classes, notes, default_fields=("image", "target"))
