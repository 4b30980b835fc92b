"""`Joint`: applies one transform to several fields, with the same random parameters."""

from typing import TYPE_CHECKING, Any

from ffcv_bridge.errors import PipelineError

if TYPE_CHECKING:
    from ffcv_bridge.ir.roles import Role


class Joint:
    """Applies one transform, with one draw, to the fields whose lists hold its members.

    `transform` is from albumentations or torchvision v2, or mixes a batch as timm's `Mixup` does,
    or is the user's own function of `(image, target)`.
    A member is one of the attributes below, listed as a step. Other steps may precede or follow it.

    Attributes:
        image: Required. Several fields may use it.
        mask: Must have the image's size. Several fields may use it.
        boxes: Rows from a `JSONField` or an `NDArrayField`. Yields a list of tensors.
        keypoints: Like `boxes`.
        labels: Like `boxes`, one per box or keypoint. For a batch mixer, one per image.
        target: Any field's value, as a torch Dataset would give it. `transform(image, target)`
            returns both. Several fields may use it, beside one `image` and no other member.
    """

    def __init__(self, transform: Any) -> None:
        if not callable(transform) or isinstance(transform, type):
            problem = f"Joint takes one transform, not {transform!r:.60}."
            raise PipelineError(problem, remedy="Put several in a Compose.")
        self.transform = transform
        self.image, self.mask = Member(self, "image"), Member(self, "mask")
        self.boxes, self.labels = Member(self, "boxes"), Member(self, "labels")
        self.keypoints, self.target = Member(self, "keypoints"), Member(self, "target")

    def __repr__(self) -> str:
        return f"Joint({self.transform!r})"


class Member:
    """The step that passes one field to a `Joint`, in a role such as image or mask."""

    def __init__(self, joint: Joint, role: "Role") -> None:
        self.joint, self.role = joint, role
        self.__wrapped__ = joint.transform  # Messages show this step under the transform's name.

    def __repr__(self) -> str:
        return f"{self.joint!r}.{self.role}"
