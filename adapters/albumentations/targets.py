"""Passes masks, boxes and keypoints to albumentations' transforms, and collects the results."""

from collections.abc import Callable, Set
from typing import Any

import numpy as np

from ffcv_bridge.adapters.albumentations.resizes import AREA
from ffcv_bridge.adapters.base import copy_with
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.roles import Role, Targets
from ffcv_bridge.compiler.ir.samples import name_dtype, to_tensor

_KEYS: dict[Role, str] = {"boxes": "bboxes", "keypoints": "keypoints"}
_PARAMETERS = {
    "boxes": 'bbox_params=A.BboxParams("pascal_voc")',
    "keypoints": 'keypoint_params=A.KeypointParams("xy")',
}


def check_roles(transform: object, roles: Set[Role]) -> None:
    if "target" in roles:
        raise Declined("it takes no whole target. Use .mask and .boxes, or call it in a function")
    for role, key in _KEYS.items():
        if role in roles and key not in getattr(transform, "processors", {}):
            raise Declined(
                f"it has no format configured for {role}. "
                f"Use an A.Compose with, for example, {_PARAMETERS[role]}"
            )


def find_owner(transform: Any, field: str, given: Targets) -> Role:
    """Labels belong to the boxes, if there are any, unless `keypoint_params` names their field."""
    if "keypoints" not in given.points:
        return "boxes"
    is_named = field in (transform.processors["keypoints"].params.label_fields or ())
    return "keypoints" if is_named or "boxes" not in given.points else "boxes"


def call(transform: Any, given: Targets, invoke: Callable[[Any, dict[str, Any]], Any]) -> Targets:
    """Call `transform` on all targets, with a row index appended to each box and keypoint.

    The surviving indices select the labels, which albumentations would otherwise cast to float32.
    """
    images = _name_targets("image", given.images)
    masks = _name_targets("mask", list(map(_give_a_channel, given.masks)))
    if len(images) > 1 or len(masks) > 1:
        transform.add_targets({key: key.partition("_")[0] for key in images | masks if "_" in key})
    data = images | masks
    for role, key in _KEYS.items():
        if (processor := getattr(transform, "processors", {}).get(key)) is None:
            continue
        rows = given.points.get(role, np.zeros((0, 4), np.float32))
        rows = rows.reshape(-1, rows.shape[-1])
        data[key] = np.column_stack([rows, np.arange(len(rows), dtype=np.float32)])
        for name in processor.params.label_fields or ():
            data[name] = np.zeros(len(rows))

    result = invoke(transform, data)

    points = {}
    kept = {}  # The indices of the rows, or of the groups of keypoints, that remain.
    for role, before in given.points.items():
        rows = np.asarray(result[_KEYS[role]], np.float32).reshape(-1, before.shape[-1] + 1)
        points[role] = _regroup(rows[:, :-1], before)
        kept[role] = rows[:, -1].astype(np.int64) if before.ndim == 2 else np.arange(len(before))
    if given.has_groups:
        kept["keypoints"] = kept["boxes"]
        points["keypoints"] = points["keypoints"][kept["boxes"]]
    labels = {
        name: values[kept[find_owner(transform, name, given)]]
        for name, values in given.labels.items()
    }
    restored = [_restore_int64(result[key], before) for key, before in masks.items()]
    for place, before in enumerate(given.masks):
        if place in given.stacks or not before.size:
            channels = kept["boxes"] if place in given.stacks else np.arange(0)
            restored[place] = _select_channels(restored[place], channels, result["image"])
    return Targets([result[key] for key in images], restored, points, labels)


def _give_a_channel(mask: np.ndarray) -> np.ndarray:
    """An image without instances has a mask without channels, which OpenCV rejects."""
    return mask if mask.size else np.zeros((*mask.shape[:2], 1), mask.dtype)


def _select_channels(mask: Any, channels: np.ndarray, image: Any) -> Any:
    """`ToTensorV2` makes the image CHW, and the mask too if it has `transpose_mask`."""
    if isinstance(mask, np.ndarray):
        return np.atleast_3d(mask).take(channels, 2)
    mask = mask[..., None] if mask.ndim == 2 else mask
    return mask[..., channels] if mask.shape[:2] == image.shape[1:] else mask[channels]


def _name_targets(key: str, values: list[Any]) -> dict[str, Any]:
    if len(values) == 1:
        return {key: values[0]}
    return {f"{key}_{number}" if number else key: value for number, value in enumerate(values)}


def _regroup(rows: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Restore the shape of keypoints that were passed in groups, one group per object."""
    if before.ndim > 2 and rows.size != before.size:
        raise ValueError("it dropped some keypoints of a group. Pass remove_invisible=False")
    return rows.reshape(before.shape) if before.ndim > 2 else rows


def _restore_int64(mask: Any, before: np.ndarray) -> Any:
    """Restore an int64 mask. OpenCV casts it to int32, but only in samples whose draw calls it."""
    if before.dtype != np.int64 or name_dtype(mask.dtype) != "int32":
        return mask
    return mask.astype(np.int64) if isinstance(mask, np.ndarray) else to_tensor(mask).long()


def make_mask_equivalent(transform: object) -> Any:
    """Return a transform that does to an image what `transform` does to a mask."""
    settings = vars(transform)
    changes = {}
    for name, for_masks in (("interpolation", "mask_interpolation"), ("fill", "fill_mask")):
        if name in settings:
            changes[name] = settings.get(for_masks)
    if settings.get("area_for_downscale") == "image":
        changes["area_for_downscale"] = None
    is_crop = type(transform).__name__ in ("RandomResizedCrop", "RandomSizedCrop")
    if is_crop and settings.get("area_for_downscale") == "image_mask":
        changes["interpolation"] = AREA  # In 2.0.8 these two also use AREA to enlarge masks.
    return copy_with(transform, **changes)
