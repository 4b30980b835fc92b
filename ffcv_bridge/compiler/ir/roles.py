"""The roles that a `Joint`'s fields can have, and the container that passes them together."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Role = Literal["image", "mask", "boxes", "labels", "keypoints", "target"]

IMAGE: frozenset[Role] = frozenset({"image"})
PIXELS: frozenset[Role] = frozenset({"image", "mask"})
POINTS: frozenset[Role] = frozenset({"boxes", "keypoints"})
LISTS = POINTS | frozenset[Role]({"labels"})
FILES: frozenset[Role] = frozenset({"image", "target"})  # These may be given as PIL images.
EVERYTHING = PIXELS | LISTS | frozenset[Role]({"target"})


@dataclass(frozen=True)
class Targets:
    """The fields of one sample. Images and masks are of the kinds that the library takes."""

    images: list[Any]
    masks: list[Any]
    points: dict[Role, np.ndarray] = field(default_factory=dict)  # A row per box or keypoint.
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # Keyed by field name.
    stacks: frozenset[int] = frozenset()  # The places of masks that have a channel for each box.

    def check_labels(self, name: str, owner: Role, remedy: str) -> None:
        if (count := len(self.labels[name])) != (wanted := len(self.points[owner])):
            raise ValueError(f"{name!r} has {count} labels for {wanted} {owner}. {remedy}")

    @property
    def has_groups(self) -> bool:
        """Whether each box has a group of keypoints, which is kept or dropped with the box."""
        boxes = self.points.get("boxes")
        keypoints = self.points.get("keypoints")
        if boxes is None or keypoints is None:
            return False
        return keypoints.ndim == 3 and len(keypoints) == len(boxes)
