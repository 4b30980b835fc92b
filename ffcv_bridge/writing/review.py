"""Warns of records that can be stored, but probably not as their owner expects."""

import numbers
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ffcv_bridge.errors import KEEPING_CLASS_IDS
from ffcv_bridge.writing.columns import Cell, is_array
from ffcv_bridge.writing.encoding import DARK_LIMIT, Encoded, Encoder
from ffcv_bridge.writing.records import Sample

# Such as xmin, x_1, center_x or bbox_left. A lone y is usually a label.
_COORDINATE = re.compile(r"(.*_)?(c?x|[xy]_?(min|max|center|\d+)|left|top)", re.IGNORECASE)

_Concern = tuple[str, str]  # Its kind, and the message that follows the sample's name.


class Reviewer:
    """Reports each kind of concern once, and at once, so that a long run can be stopped early."""

    def __init__(self, encoder: Encoder) -> None:
        options = {"max_side": encoder.max_side, "quality": encoder.quality, "raw": encoder.raw}
        self._options = [name for name, value in options.items() if value]
        self._modes: dict[str, str] = {}  # Of each field's first image.
        self._reported: set[str] = set()

    def review(self, sample: Sample, cells: Mapping[str, Cell]) -> None:
        for kind, message in self._list_concerns(sample, cells):
            if kind not in self._reported:
                self._reported.add(kind)
                text = f"{sample.name} {message} Other such samples are not reported."
                warnings.warn(text, stacklevel=4)

    def _list_concerns(self, sample: Sample, cells: Mapping[str, Cell]) -> Iterator[_Concern]:
        for name, cell in cells.items():
            if cell.mode and cell.mode != (first := self._modes.setdefault(name, cell.mode)):
                yield (
                    f"mode of {name}",
                    f"has a {name} of mode {cell.mode}, but the first has mode {first}, so they "
                    "may not fit in one batch. Save them in one mode, or read photos with "
                    f'Decode("RGB"). {KEEPING_CLASS_IDS}',
                )
        if "image" in cells and (image := cells["image"].image):
            if image.is_dark:
                yield (
                    "dark",
                    f"has 16-bit values that all lie below {DARK_LIMIT:,}, so it is nearly black "
                    "when scaled to 8 bits. To keep all bits, store the files in a field with "
                    "another name than `image`, and read them with Decode().",
                )
            yield from _list_misfits(sample, cells, image)
        elif self._options:
            yield (
                "options",
                f"has no field named `image`, only {list(cells)}, so these options have "
                f"no effect: {', '.join(self._options)}. Give the photos' field that name.",
            )


def _list_misfits(sample: Sample, cells: Mapping[str, Cell], image: Encoded) -> Iterator[_Concern]:
    """Compare the image's size, before and after `write` changed it, with its annotations'."""
    size = image.width, image.height
    stages = {size, image.turned_from, image.shrunk_from}
    sizes = {name: cell.size for name, cell in cells.items() if cell.size}
    if is_array(mask := sample.record.get("mask")) and mask.ndim in (2, 3):
        shape = tuple(mask.shape)[::-1]
        sizes["mask"] = shape[-2:] if shape[-2:] in stages else shape[:2]  # HWC or CHW.
    for subject, found in (("a mask", sizes.get("mask")), ("a stated size", sample.stated_size)):
        if found and found not in stages:
            yield (
                subject,
                f"has {subject} of {found[0]} x {found[1]}, but its image is {size[0]} x "
                f"{size[1]}. Check that they belong together, and whether the image was resized "
                "or has an EXIF orientation that was ignored.",
            )
    if not (image.turned_from or image.shrunk_from):
        return
    evidence = {*sizes.values(), sample.stated_size} - {None}
    others = (it for it in sample.record.items() if it[0] != "image")
    if not (sizes or any(_may_hold_geometry(name, value) for name, value in others)):
        return
    risk = "but its other fields were not, so masks and boxes may not fit it."
    if image.shrunk_from and evidence != {size}:
        yield "shrunk", f"was shrunk, {risk} To keep its size, set no longest side."
    # Sizes show that annotations are upright only if the turn swapped two different sides.
    upright = image.shrunk_from or size
    is_upright = evidence and evidence <= {size, upright} and upright != image.turned_from
    if image.turned_from and not is_upright:
        yield (
            "turned",
            f"was turned by its EXIF orientation, {risk} If they were made for the image as it is "
            "stored, pass apply_exif=False or --no-exif.",
        )


def _may_hold_geometry(name: str, value: Any) -> bool:
    if is_array(value) and value.ndim < 2:
        value = value.tolist()
    if value is None or isinstance(value, numbers.Number | np.bool_ | str):
        return bool(_COORDINATE.fullmatch(name))
    if isinstance(value, list | tuple):  # Class names, one class number and flags are no positions.
        is_flat = all(isinstance(it, numbers.Number | np.bool_ | str) for it in value)
        values = [it for it in value if not isinstance(it, str)]
        return not is_flat or (len(values) > 1 and not set(values) <= {-1, 0, 1})
    return True
