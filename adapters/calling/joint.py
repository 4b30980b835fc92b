"""Callables that pass the fields of a `Joint` to its transform. They may run in workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffcv_bridge.adapters.calling.calls import isolate
from ffcv_bridge.adapters.calling.conversion import Conversion
from ffcv_bridge.adapters.registry import find_joint_adapter
from ffcv_bridge.adapters.torchvision.marking import mark_for_v2
from ffcv_bridge.compiler.ir.roles import POINTS, Role, Targets
from ffcv_bridge.compiler.ir.samples import find_kind, to_array, to_tensor

Convert = Callable[[Conversion, Any], Any]  # Applies a conversion, perhaps lazily.

_COLUMNS = {"boxes": 4, "keypoints": 2}  # The minimum number of columns.
_TO_UINT8 = Conversion("tensor", rescale="to_uint8")


@dataclass(frozen=True)
class Binding:
    """How one field's sample is converted for the transform, and converted back."""

    field: str
    role: Role
    conversion: Conversion
    empty: Any = None  # For boxes, labels and keypoints: an array with zero rows.
    is_rescaled: bool = False  # The result holds uint8 values that we scaled to 0..1.
    is_stack: bool = False  # A mask with a channel for each box, which is dropped with the box.

    def convert(self, sample: object, apply: Convert = Conversion.__call__) -> Any:
        if self.empty is not None:
            rows = read_rows(self.role, sample)
            return rows if rows.size else self.empty.copy()
        return apply(self.conversion, sample)

    def restore(self, result: Any) -> Any:
        if self.empty is not None:
            return to_tensor(np.ascontiguousarray(result))
        if self.is_rescaled:
            return _TO_UINT8(result)
        if self.conversion.flattens and result.ndim == 2:
            return result[None] if find_kind(result) == "tensor" else result[..., None]
        return result


def read_rows(role: Role, sample: object) -> np.ndarray:
    """Return boxes, labels or keypoints as an array. Raises if the sample is malformed."""
    rows = np.atleast_1d(to_array(sample))
    if rows.dtype.kind not in "biuf":
        raise TypeError(
            f"{role} must be numbers, not {sample!r:.60}. Put a function before .{role} that "
            "extracts or converts them"
        )
    if role not in POINTS:
        return rows
    if rows.size and rows.shape[-1] < _COLUMNS[role]:
        raise ValueError(f"{role} need {_COLUMNS[role]} numbers each, but have shape {rows.shape}")
    return np.atleast_2d(rows).astype(np.float32)


def make_empty(role: Role, samples: Sequence[object]) -> np.ndarray:
    """Return a zero-row array like those of `samples`. An empty JSON list has no dtype or width."""
    for sample in samples:
        try:
            if (rows := read_rows(role, sample)).size:
                return rows[:0].copy()
        except (TypeError, ValueError):
            continue
    return np.zeros((0, _COLUMNS[role]), np.float32) if role in POINTS else np.zeros(0, np.int64)


class JointCall:
    """Calls a `Joint`'s transform. Takes and returns a tuple with one sample per binding."""

    def __init__(self, transform: object, bindings: Sequence[Binding]) -> None:
        self.__wrapped__ = isolate(transform)
        self._bindings = bindings
        self._adapter = find_joint_adapter(transform)
        masks = (binding for binding in bindings if binding.role == "mask")
        self._stacks = frozenset(place for place, mask in enumerate(masks) if mask.is_stack)

    def __call__(
        self, samples: Sequence[object], apply: Convert = Conversion.__call__
    ) -> tuple[Any, ...]:
        given = Targets([], [], stacks=self._stacks)
        for binding, sample in zip(self._bindings, samples, strict=True):
            value = binding.convert(sample, apply)
            if binding.role in POINTS:
                given.points[binding.role] = value
            elif binding.role == "labels":
                given.labels[binding.field] = value
            else:
                (given.images if binding.role == "image" else given.masks).append(value)
        _check_stacks(given)
        owners = {
            name: self._adapter.find_owner(self.__wrapped__, name, given) for name in given.labels
        }
        given = _drop_padding(given, owners)
        for name, owner in owners.items():
            given.check_labels(name, owner, "Store one for each")
        result = self._adapter.call_jointly(self.__wrapped__, given)

        def pick(binding: Binding) -> Any:
            if binding.role in POINTS:
                return result.points[binding.role]
            if binding.role == "labels":
                return result.labels[binding.field]
            return (result.images if binding.role == "image" else result.masks).pop(0)

        return tuple(binding.restore(pick(binding)) for binding in self._bindings)


class TargetCall(JointCall):
    """Calls the transform with an image and whole targets, as a torch Dataset would."""

    def __call__(
        self, samples: Sequence[object], apply: Convert = Conversion.__call__
    ) -> tuple[Any, ...]:
        names = [binding.field for binding in self._bindings]
        transform = mark_for_v2(self.__wrapped__, names, "Put a function before .target that")
        pairs = zip(self._bindings, samples, strict=True)
        results = transform(*(binding.convert(sample, apply) for binding, sample in pairs))
        if not (isinstance(results, list | tuple) and len(results) == len(samples)):
            listed = ", ".join(names)
            raise TypeError(f"it must return a value for each of its arguments: ({listed})")
        return tuple(results)


def _check_stacks(targets: Targets) -> None:
    for place in targets.stacks:
        mask = targets.masks[place]
        boxes = targets.points["boxes"]
        if (count := mask.shape[0 if find_kind(mask) == "tensor" else 2]) != len(boxes):
            raise ValueError(
                f"it has {count} masks for {len(boxes)} boxes, but the first samples had one for "
                "each. Store one for each, or pass both to a function of your own through .target"
            )


def _drop_padding(targets: Targets, owners: dict[str, Role]) -> Targets:
    """Drop boxes of 0, -1 or NaN, with which users pad to an `NDArrayField`'s fixed shape."""
    if (boxes := targets.points.get("boxes")) is None:
        return targets
    is_real = (boxes[:, :4] > 0).any(axis=1) | (np.ptp(boxes[:, :4], axis=1) > 0)
    if is_real.all():
        return targets
    padded: tuple[Role, ...] = ("boxes", "keypoints") if targets.has_groups else ("boxes",)
    points = targets.points | {role: targets.points[role][is_real] for role in padded}
    labels = {
        name: values[is_real] if owners[name] in padded and len(values) == len(boxes) else values
        for name, values in targets.labels.items()
    }
    masks = list(targets.masks)
    for place in targets.stacks:
        mask = masks[place]
        masks[place] = mask[is_real] if find_kind(mask) == "tensor" else mask.compress(is_real, 2)
    return replace(targets, masks=masks, points=points, labels=labels)


class OnMask:
    """Applies an isolated transform to a mask, by passing the mask with a black dummy image."""

    def __init__(self, transform: object) -> None:
        self.__wrapped__ = transform

    def __call__(self, mask: Any) -> Any:
        adapter = find_joint_adapter(self.__wrapped__)
        kind = find_kind(mask)
        *size, channels = (mask.movedim(0, 2) if kind == "tensor" else mask).shape
        binding = Binding("", "mask", Conversion(kind, flattens=channels == 1))
        convert = Conversion(adapter.mask_kind, "hwc", None, adapter.find_image_class())
        given = Targets([convert(np.zeros((*size, 3), np.uint8))], [binding.convert(mask)])
        return binding.restore(adapter.call_jointly(self.__wrapped__, given).masks[0])
