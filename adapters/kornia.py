"""Adapter for kornia's modules and functions, which take batches of floats in 0..1."""

from collections.abc import Set
from typing import Any

import numpy as np
import torch

from ffcv_bridge.adapters.base import JointAdapter, inherits
from ffcv_bridge.compiler.ir.descriptions import Declined
from ffcv_bridge.compiler.ir.roles import Role, Targets
from ffcv_bridge.compiler.ir.samples import Kind, to_array, to_tensor

_EXACT_IN_FLOAT32 = 1 << 24


class KorniaAdapter(JointAdapter):
    package = "kornia"
    mask_kind = "tensor"
    wants_unit_range = True
    stores_parameters = True

    def list_kinds(self, transform: object) -> tuple[Kind, ...]:
        return ("tensor",)

    def mixes_samples(self, transform: object) -> bool:
        modules = transform.modules() if isinstance(transform, torch.nn.Module) else ()
        classes = (cls for module in modules for cls in type(module).__mro__)
        return any(cls.__name__.startswith("MixAugmentationBase") for cls in classes)

    def call(self, transform: Any, sample: Any) -> Any:
        expects_more = _takes_targets(transform) and len(_list_keys(transform)) != 1
        keywords = {"data_keys": ["input"]} if expects_more else {}
        if sample.ndim != 3:
            return transform(sample, **keywords)
        result = transform(sample[None], **keywords)
        is_batch = isinstance(result, torch.Tensor) and result.ndim > 0 and len(result) == 1
        return result[0] if is_batch else result

    def read_statistics(self, transform: Any) -> tuple[Any, Any] | None:
        if not self.is_own_class(transform, "Normalize"):
            return None
        settings = getattr(transform, "flags", None)  # Only in `augmentation`, not in `enhance`.
        return (settings["mean"], settings["std"]) if settings else (transform.mean, transform.std)

    def check_roles(self, transform: object, roles: Set[Role]) -> None:
        if not _takes_targets(transform):
            raise Declined("it takes only an image. Put it in kornia's AugmentationSequential")
        if "target" in roles:
            raise Declined(
                "it takes no whole target. Use .mask and .boxes, or call it in a function"
            )
        if "boxes" in roles:
            _find_box_key(transform)

    def call_jointly(self, transform: Any, given: Targets) -> Targets:
        """Call with a batch of one. kornia drops no box and no keypoint, so all labels stay."""
        first = given.images[0]
        inputs = [("input", image[None]) for image in given.images]
        inputs += [("mask", _convert_mask(mask)) for mask in given.masks]
        moving = {role: rows for role, rows in given.points.items() if rows.size}
        for role, rows in moving.items():
            key = _find_box_key(transform) if role == "boxes" else "keypoints"
            inputs.append((key, _convert_points(role, rows).to(first.device)))

        keys, values = zip(*inputs, strict=True)
        result = transform(*values, data_keys=list(keys))

        results = (output[0] for output in (result if len(inputs) > 1 else [result]))
        images = [next(results) for _ in given.images]
        masks = [_restore_mask(next(results), before) for before in given.masks]
        moved = {role: _restore_points(next(results), rows) for role, rows in moving.items()}
        return Targets(images, masks, given.points | moved, given.labels)


def _takes_targets(transform: object) -> bool:
    return inherits(transform, "AugmentationSequential")


def _list_keys(transform: Any) -> list[str]:
    return [key.name.lower() for key in transform.data_keys or ()]


def _find_box_key(transform: object) -> str:
    """Return the data key that gives the boxes' format. The Joint's members imply all others."""
    keys = {key for key in _list_keys(transform) if key.startswith("bbox")}
    if keys not in ({"bbox_xyxy"}, {"bbox_xywh"}):
        raise Declined(
            'its data_keys must give the format of the boxes, by either "bbox_xyxy" or "bbox_xywh"'
        )
    return keys.pop()


def _convert_mask(mask: torch.Tensor) -> torch.Tensor:
    """Return a batch of one float mask, which is the only kind that all releases take."""
    floats = mask if mask.is_floating_point() else mask.float()
    may_round = floats is not mask and mask.itemsize > 2
    if may_round and floats.abs().max() >= _EXACT_IN_FLOAT32:
        raise ValueError(
            f"kornia moves masks as float32, which cannot hold ids of {_EXACT_IN_FLOAT32:,} and "
            "more. Renumber them in a function before .mask"
        )
    return floats.reshape(1, -1, *mask.shape[-2:])


def _restore_mask(mask: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    mask = mask if before.is_floating_point() else mask.round()
    return (mask[0] if before.ndim == 2 else mask).to(before.dtype)


def _convert_points(role: Role, rows: np.ndarray) -> torch.Tensor:
    if role == "boxes" and rows.shape[1:] != (4,):
        raise ValueError(f"boxes must be rows of four numbers, but have shape {rows.shape}")
    return to_tensor(rows[None] if role == "boxes" else rows[..., :2].reshape(1, -1, 2))


def _restore_points(points: torch.Tensor, before: np.ndarray) -> np.ndarray:
    """Restore the groups of keypoints, and the columns after x and y, such as visibility."""
    rows = before.copy()
    columns = points.shape[-1]
    rows[..., :columns] = to_array(points).reshape(*before.shape[:-1], columns)
    return rows
