"""How albumentations takes masks, boxes and keypoints."""

from collections.abc import Set
from typing import Any

import numpy as np

from ffcv_bridge.adapters.albumentations.geometry import AREA
from ffcv_bridge.adapters.base import copy_with
from ffcv_bridge.ir.descriptions import Declined
from ffcv_bridge.ir.roles import Role, Targets
from ffcv_bridge.ir.samples import name_dtype, to_tensor

_KEYS: dict[Role, str] = {"boxes": "bboxes", "keypoints": "keypoints"}
_PARAMETERS = {
    "boxes": 'bbox_params=A.BboxParams("pascal_voc")',
    "keypoints": 'keypoint_params=A.KeypointParams("xy")',
}


def check_roles(transform: Any, roles: Set[Role]) -> None:
    for role, key in _KEYS.items():
        if role in roles and key not in getattr(transform, "processors", {}):
            raise Declined(
                f"it is not told the format of its {role}. "
                f"Use an A.Compose with, for example, {_PARAMETERS[role]}"
            )


def call(transform: Any, given: Targets) -> Targets:
    """Each box and keypoint carries its row's number, by which we then pick its labels.

    albumentations would take the labels themselves through float32.
    """
    images, masks = _name("image", given.images), _name("mask", given.masks)
    if extra := {key: key.partition("_")[0] for key in images | masks if "_" in key}:
        transform.add_targets(extra)
    data, owner = images | masks, "boxes" if "boxes" in given.points else "keypoints"
    owners: dict[str, Any] = dict.fromkeys(given.labels, owner)
    for role, key in _KEYS.items():
        if (processor := getattr(transform, "processors", {}).get(key)) is None:
            continue
        rows = given.points.get(role, np.zeros((0, 4), np.float32))
        rows = rows.reshape(-1, rows.shape[-1])
        data[key] = np.column_stack([rows, np.arange(len(rows), dtype=np.float32)])
        for name in processor.params.label_fields or ():
            data[name] = np.zeros(len(rows))
            owners |= {name: role} if name in owners and role in given.points else {}

    result = transform(**data)

    points, kept = {}, {}
    for role, before in given.points.items():
        rows = np.asarray(result[_KEYS[role]], np.float32).reshape(-1, before.shape[-1] + 1)
        points[role], kept[role] = _group(rows[:, :-1], before), rows[:, -1].astype(np.int64)
    if given.has_groups:
        points["keypoints"] = points["keypoints"][kept["boxes"]]
    labels = {}
    for name, owner in owners.items():
        given.check_labels(name, owner, "Store one for each")
        labels[name] = given.labels[name][kept[owner] if points[owner].ndim == 2 else slice(None)]
    widened = [_widen(result[key], before) for key, before in masks.items()]
    return Targets([result[key] for key in images], widened, points, labels)


def _name(key: str, values: list[Any]) -> dict[str, Any]:
    return {f"{key}_{number}" if number else key: value for number, value in enumerate(values)}


def _group(rows: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Give keypoints that came in groups, one for each object, their shape back."""
    if before.ndim > 2 and rows.size != before.size:
        raise ValueError("it dropped some keypoints of a group. Pass remove_invisible=False")
    return rows.reshape(before.shape) if before.ndim > 2 else rows


def _widen(mask: Any, before: np.ndarray) -> Any:
    """OpenCV makes int32 of int64, but only in the samples that draw one of its routines."""
    if (name_dtype(before.dtype), name_dtype(mask.dtype)) != ("int64", "int32"):
        return mask
    return mask.astype(np.int64) if isinstance(mask, np.ndarray) else to_tensor(mask).long()


def make_mask_equivalent(transform: Any) -> Any:
    """Return a transform that does to an image what this one does to a mask."""
    settings, changes = vars(transform), {}
    for name, for_masks in (("interpolation", "mask_interpolation"), ("fill", "fill_mask")):
        if name in settings:
            changes[name] = settings.get(for_masks)
    if settings.get("area_for_downscale") == "image":
        changes["area_for_downscale"] = None
    is_crop = type(transform).__name__ in ("RandomResizedCrop", "RandomSizedCrop")
    if is_crop and settings.get("area_for_downscale") == "image_mask":
        changes["interpolation"] = AREA  # In 2.0.8 these two use it for masks that grow, too.
    return copy_with(transform, **changes)
