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
    samples: dict[Any, Sample] = {}
    for image in sorted(coco["images"], key=lambda it: it["id"]):
        if (key := image["id"]) in samples:
            raise ValueError(f"two images have the id {key!r}")
        file = images / image["file_name"].replace("\\", "/")
        record = {"image": file, "target": [], "image_id": key}
        size = image.get("width"), image.get("height")
        is_stated = all(isinstance(side, int | float) and side > 0 for side in size)
        samples[key] = Sample(f"Image {key!r} of {path}", record, size if is_stated else None)
    strays, notes = list[Any](), []
    for annotation in coco.get("annotations", ()):
        sample = samples.get(annotation["image_id"])
        (strays if sample is None else sample.record["target"]).append(annotation)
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
    return Source(
        iter(samples.values()),
        len(samples),
        classes,
        notes,
        ("image", "target"),
        class_field="target",
    )
