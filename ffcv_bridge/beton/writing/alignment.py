"""Refuses a sample whose masks, other images or coordinates may not fit its image as stored.

Nothing says which fields hold positions. So every value counts as one that may, unless it is
plainly something else or the caller vouches for it.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from PIL import Image

from ffcv_bridge.beton.writing.columns import is_array, to_number
from ffcv_bridge.beton.writing.encoding import Encoded
from ffcv_bridge.beton.writing.records import Sample, Size, SkippableError, refuse
from ffcv_bridge.utils.trees import list_leaves

_KEEPING_SIDES = (
    Image.Transpose.FLIP_LEFT_RIGHT,
    Image.Transpose.FLIP_TOP_BOTTOM,
    Image.Transpose.ROTATE_180,
)
_MAX_COORDINATES = 6  # In one row of an array of boxes or keypoints.
# Such as xmin, x_1, center_x or bbox_left. A lone y is usually a label.
_COORDINATE = re.compile(r"(.*_)?(c?x|[xy]_?(min|max|center|\d+)|left|top)|.+_y", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\w./-])-?\d+(?:\.\d+)?(?![\w/-])")
_WORD = re.compile(r"[^\W\d_]{3,}")
_STRUCTURED = re.compile(r"^\s*[\[{<].*[\]}>]\s*$|(\d[\s,;]+-?[\d.]*){3}\d", re.DOTALL)


@dataclass(frozen=True)
class AlignmentCheck:
    is_upright: bool  # Whether all fields are known to be made for the upright images.
    scale_invariant: Collection[str]
    class_field: str

    def __call__(self, sample: Sample, images: Mapping[str, Encoded]) -> None:
        """`images` are those of the sample's values that are images, as they are stored."""
        is_changed = any(
            image.transpose is not None or image.shrunk_from for image in images.values()
        )
        if not (images and (is_changed or sample.stated_size or "mask" in sample.record)):
            return
        sizes = {name: image.size for name, image in images.items()}
        main = min(images, key=lambda name: (name != "image", name == "mask"))
        photo = images[main]
        upright = photo.shrunk_from or photo.size
        if size := _measure_mask(sample.record.get("mask"), (photo.size, upright, upright[::-1])):
            sizes["mask"] = size
        if sample.stated_size and sample.record.get("target"):
            sizes["target"] = sample.stated_size
        if not self.is_upright:
            self._check_turns(sample, images, sizes | {main: upright})
        exempt = {name for name, size in sizes.items() if size == photo.size}
        exempt.update(self.scale_invariant)
        is_shrunk = photo.shrunk_from is not None
        if is_shrunk and (names := self._find_positions(sample, sizes, exempt, is_turned=False)):
            raise refuse(
                f"{sample.name} would be shrunk, but not the positions that {names} may hold.",
                "Leave {max_side} out. If these fields fit an image of any size, name them "
                "with {scale_invariant}.",
            )
        for name in sizes.keys() & {"mask", "target"} - exempt:
            raise refuse(
                f"{sample.name} has a {name} for {_format(sizes[name])} pixels, but its image is "
                f"{_format(photo.size)}.",
                _advise(sizes[name], photo),
                SkippableError,
            )

    def _check_turns(
        self, sample: Sample, images: Mapping[str, Encoded], sizes: Mapping[str, Size]
    ) -> None:
        turned = [name for name, image in images.items() if image.transpose is not None]
        if not turned:
            return
        upright = sizes[turned[0]]
        others = {size for name, size in sizes.items() if name not in turned}
        # Sizes show that the other fields are upright only if the turn swapped two unequal sides.
        swaps_sides = images[turned[0]].transpose not in _KEEPING_SIDES
        if swaps_sides and upright in others and upright[::-1] not in others:
            return
        if names := self._find_positions(sample, sizes, turned, is_turned=True):
            raise refuse(
                f"{sample.name} has an EXIF orientation that turns its {turned[0]}, but not the "
                f"positions that {names} may hold.",
                "Pass {no_exif} if they were made for the image as it is stored, which is how "
                "Pillow opens it. Pass {exif} if they fit the upright image, or hold no positions.",
            )

    def _find_positions(
        self, sample: Sample, sizes: Mapping[str, Size], exempt: Collection[str], is_turned: bool
    ) -> list[str]:
        """Return the fields that may hold positions. It takes two numbers to make a point."""
        counts = {}
        for name, value in sample.record.items():
            is_label = name in ("label", self.class_field)
            if name in exempt or (is_label and isinstance(to_number(value), int)):
                continue
            found = islice(_list_coordinates(value, is_turned), 2)
            counts[name] = 2 if name in sizes else len(list(found))
        names = [name for name, count in counts.items() if count]
        return names if sum(counts.values()) > 1 or any(map(_COORDINATE.fullmatch, names)) else []


def _list_coordinates(value: object, is_turned: bool) -> Iterator[float]:
    """Yield the numbers that may be coordinates. Fractions of a side survive only shrinking."""
    for leaf in list_leaves(value):
        for number in _list_numbers(leaf):
            if abs(number) > 1 or (is_turned and 0 < abs(number) < 1):
                yield number


def _list_numbers(leaf: object) -> list[float]:
    if isinstance(leaf, str):
        found = list(map(float, _NUMBER.findall(leaf)))
        is_prose = len(found) <= len(_WORD.findall(leaf)) and not _STRUCTURED.search(leaf)
        return [] if is_prose else found
    if leaf is None or (is_array(leaf) and 0 in leaf.shape):
        return []
    if is_array(leaf) and leaf.ndim < 2:
        return [item for item in leaf.reshape(-1).tolist() if isinstance(item, int | float)]
    number = to_number(leaf)
    return [float("inf")] * 2 if number is None else [number]  # Anything else may hold positions.


def _measure_mask(mask: object, likely: Collection[Size]) -> Size | None:
    """Return an array's size as a mask, unless it looks like rows of coordinates."""
    if not is_array(mask) or mask.ndim not in (2, 3):
        return None
    shape = tuple(mask.shape)[::-1]
    for size in (shape[:2], shape[-2:]):  # CHW or HWC.
        if size in likely:
            return size
    if shape[0] > _MAX_COORDINATES:
        return shape[:2]
    return shape[-2:] if mask.ndim == 3 and "float" not in str(mask.dtype) else None


def _advise(found: Size, photo: Encoded) -> str:
    if found[::-1] == photo.size and photo.transpose is not None:
        return "The image was turned by its EXIF orientation, so pass {no_exif}."
    return (
        "Check that they belong together, and that no EXIF orientation was ignored. If the sizes "
        "are meant to differ, name the field with {scale_invariant}. Or leave it out with {skip}."
    )


def _format(size: Size) -> str:
    return f"{size[0]} x {size[1]}"
