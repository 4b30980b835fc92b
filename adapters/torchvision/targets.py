"""Passes masks, boxes and keypoints to v2 transforms. User code is called in the same way."""

import importlib
from typing import Any

import numpy as np
import torch

from ffcv_bridge.compiler.ir.roles import EVERYTHING, IMAGE, PIXELS, Role, Targets
from ffcv_bridge.compiler.ir.samples import to_array, to_tensor

_IMAGE_ONLY = frozenset(
    {
        *("ColorJitter", "ConvertImageDtype", "GaussianBlur", "GaussianNoise", "Grayscale"),
        *("Identity", "JPEG", "Normalize", "PILToTensor", "RGB", "RandomAdjustSharpness"),
        *("RandomAutocontrast", "RandomChannelPermutation", "RandomEqualize", "RandomErasing"),
        *("RandomGrayscale", "RandomInvert", "RandomPhotometricDistort", "RandomPosterize"),
        *("RandomSolarize", "ToImage", "ToPILImage", "ToPureTensor", "ToTensor"),
    }
)


def find_classes() -> Any:
    return importlib.import_module("torchvision.tv_tensors")


def list_changed(transform: Any, name: str | None) -> frozenset[Role]:
    """The roles that a transform without children may change. `name` is its exact class name."""
    if name != "ToDtype":
        return IMAGE if name in _IMAGE_ONLY else EVERYTHING
    if not isinstance(types := transform.dtype, dict):
        return IMAGE
    points = [getattr(find_classes(), name, None) for name in ("BoundingBoxes", "KeyPoints")]
    return EVERYTHING if any(types.get(kind, types.get("others")) for kind in points) else PIXELS


def call(transform: Any, given: Targets) -> Targets:
    """Call as torchvision's datasets do: with `(image, mask)`, or `(image, target_dict)`."""
    image, *others = given.images
    masks = [wrap_mask(mask) for mask in given.masks]
    if given.points:
        return _call_with_target(transform, given, masks)
    image, *rest = transform(image, *masks, *others)
    return Targets([image, *rest[len(masks) :]], list(map(_unwrap, rest[: len(masks)])))


def _call_with_target(transform: Any, given: Targets, masks: list[Any]) -> Targets:
    """Call with a target dict whose "labels" are row indices, which show the boxes that v2 kept.

    v2 filters only that key along with boxes. User code may use labels, so it gets the real ones.
    """
    image, *others = given.images
    size = tuple(image.shape[-2:]) if isinstance(image, torch.Tensor) else image.size[::-1]
    owner: Role = "boxes" if "boxes" in given.points else "keypoints"
    uses_indices = not (given.labels and _contains_user_code(transform))
    keys = {name: name if number else "labels" for number, name in enumerate(given.labels)}
    mask_keys = [f"masks_{number}" if number else "masks" for number in range(len(masks))]
    target: dict[str, Any] = dict(zip(mask_keys, masks, strict=True))
    target |= {role: _wrap_points(role, rows, size) for role, rows in given.points.items()}
    target |= {key: to_tensor(given.labels[name]) for name, key in keys.items()}
    target |= {"labels": torch.arange(len(given.points[owner]))} if uses_indices else {}

    image, after, *others = transform(image, target, *others)

    points = {role: _restore(after[role], rows, role) for role, rows in given.points.items()}
    labels = {name: to_array(after[key]) for name, key in keys.items()}
    if uses_indices:
        kept = to_array(after["labels"])
        labels = {name: values[kept] for name, values in given.labels.items()}
        if given.has_groups and len(points["keypoints"]) != len(points["boxes"]):
            points["keypoints"] = points["keypoints"][kept]
    result = Targets([image, *others], [_unwrap(after[key]) for key in mask_keys], points, labels)
    for name, key in keys.items():
        result.check_labels(name, owner, f"Have labels_getter return the target's {key!r} too")
    if given.has_groups and not result.has_groups:
        raise ValueError(
            "it dropped boxes but not their keypoints. Have labels_getter return those"
        )
    return result


def _contains_user_code(transform: object) -> bool:
    if not type(transform).__module__.startswith("torchvision.") or hasattr(transform, "lambd"):
        return True
    return any(map(_contains_user_code, getattr(transform, "transforms", ())))


def wrap_mask(mask: torch.Tensor) -> Any:
    """Wrap as a `Mask`. uint16 is cast to int32, because few torch functions support it."""
    return (mask.int() if mask.dtype == torch.uint16 else mask).as_subclass(find_classes().Mask)


def _unwrap(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


def _wrap_points(role: Role, rows: np.ndarray, size: tuple[int, ...]) -> Any:
    if role == "keypoints":
        return find_classes().KeyPoints(to_tensor(rows[..., :2].copy()), canvas_size=size)
    if rows.shape[1:] != (4,):
        raise ValueError(f"boxes must be rows of x1, y1, x2, y2, but have shape {rows.shape}")
    return find_classes().BoundingBoxes(to_tensor(rows), format="XYXY", canvas_size=size)


def _restore(points: torch.Tensor, before: np.ndarray, role: Role) -> np.ndarray:
    """Unwrap points. v2 takes only a keypoint's x and y, so re-attach visibility and the like."""
    rows = to_array(_unwrap(points))
    if role == "boxes" or before.shape[-1] == 2:
        return rows
    if len(rows) != len(before):
        raise ValueError("it dropped keypoints that have extra columns. Store those as labels")
    return np.concatenate([rows, before[..., 2:]], axis=-1)
