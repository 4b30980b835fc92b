"""What goes through a transform together."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Role = Literal["image", "mask", "boxes", "labels", "keypoints"]

IMAGE: frozenset[Role] = frozenset({"image"})
PIXELS: frozenset[Role] = frozenset({"image", "mask"})
POINTS: frozenset[Role] = frozenset({"boxes", "keypoints"})
LISTS = POINTS | frozenset[Role]({"labels"})
EVERYTHING = PIXELS | LISTS


@dataclass(frozen=True)
class Targets:
    """One sample. Images and masks are of the kinds that the library takes."""

    images: list[Any]
    masks: list[Any]
    points: dict[Role, np.ndarray] = field(default_factory=dict)  # A row for each.
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # By the name of their field.

    def check_labels(self, name: str, owner: Role, remedy: str) -> None:
        if (count := len(self.labels[name])) != (wanted := len(self.points[owner])):
            raise ValueError(f"{name!r} has {count} labels for {wanted} {owner}. {remedy}")

    @property
    def has_groups(self) -> bool:
        """Whether each box has a group of keypoints, which goes where the box goes."""
        boxes, keypoints = self.points.get("boxes"), self.points.get("keypoints")
        if boxes is None or keypoints is None:
            return False
        return keypoints.ndim == 3 and len(keypoints) == len(boxes)
