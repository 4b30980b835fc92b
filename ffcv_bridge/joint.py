"""`Joint`: one draw for several fields."""

from typing import TYPE_CHECKING, Any

from ffcv_bridge.errors import PipelineError

if TYPE_CHECKING:
    from ffcv_bridge.ir.roles import Role


class Joint:
    """Applies one transform, with one draw, to the fields whose lists hold its members.

    `transform` is albumentations' or torchvision v2's, or a batch mixer such as timm's `Mixup`.
    Each member may have steps before and after it.

    Attributes:
        image: Always needed. Several fields may hold it.
        mask: Of the image's size. Several fields may hold it.
        boxes: Rows from a `JSONField` or an `NDArrayField`. A list of tensors comes out.
        keypoints: Likewise.
        labels: One for each box or keypoint, likewise. For a mixer, one for each image.
    """

    def __init__(self, transform: Any) -> None:
        if not callable(transform) or isinstance(transform, type):
            raise PipelineError(
                f"Joint takes one transform, not {transform!r:.60}. Put several in a Compose."
            )
        self.transform = transform
        self.image, self.mask = Member(self, "image"), Member(self, "mask")
        self.boxes, self.labels = Member(self, "boxes"), Member(self, "labels")
        self.keypoints = Member(self, "keypoints")

    def __repr__(self) -> str:
        return f"Joint({self.transform!r})"


class Member:
    """The step at which a field meets the others of a `Joint`."""

    def __init__(self, joint: Joint, role: "Role") -> None:
        self.joint, self.role = joint, role
        self.__wrapped__ = joint.transform  # It goes by that name in messages.

    def __repr__(self) -> str:
        return f"{self.joint!r}.{self.role}"
