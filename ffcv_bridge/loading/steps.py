"""The steps that a Loader's pipelines can hold besides transforms."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ffcv_bridge.utils.errors import PipelineError

if TYPE_CHECKING:
    from ffcv_bridge.compiler.ir.roles import Role

_MODES = (None, "1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "I", "I;16", "F")


@dataclass(frozen=True, eq=False)
class Decode:
    """The first step of a list. It gives each sample's value, as a torch Dataset would.

    A `JSONField` gives parsed JSON, and an `IntField` or a `FloatField` a Python number. A
    `BytesField` may hold image files of any size in Pillow's formats, or .npy or .npz files.

    Args:
        mode: A Pillow mode to convert each image to, such as `"RGB"` or `"L"`. By default values
            arrive as stored: 16 bits stay 16 bits, and a palette image gives its indices.
    """

    mode: str | None = None

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise PipelineError(
                f"Decode has no mode {self.mode!r}.", remedy=f"Use one of {_MODES}."
            )


class Views:
    """A step that makes its field yield a tuple of batches, one for each view.

    Each view is a transform or a list of steps. It starts from the same image, which is decoded
    once, and has its own random draws, even if the same object is passed twice. Steps that follow
    `Views` in the field's list are applied to each view.
    """

    def __init__(self, *views: object) -> None:
        if not views:
            remedy = "Pass a transform or a list of steps for each view."
            raise PipelineError("Views() is empty.", remedy=remedy)
        self.views = views

    def __repr__(self) -> str:
        return f"Views({', '.join(map(repr, self.views))})"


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

    def __init__(self, transform: object) -> None:
        if not callable(transform) or isinstance(transform, type):
            problem = f"Joint takes one transform, not {transform!r:.60}."
            raise PipelineError(problem, remedy="Put several in a Compose.")
        self.transform = transform
        self.image = Member(self, "image")
        self.mask = Member(self, "mask")
        self.boxes = Member(self, "boxes")
        self.labels = Member(self, "labels")
        self.keypoints = Member(self, "keypoints")
        self.target = Member(self, "target")

    def __repr__(self) -> str:
        return f"Joint({self.transform!r})"


class Member:
    """The step that passes one field to a `Joint`, in a role such as image or mask."""

    def __init__(self, joint: Joint, role: "Role") -> None:
        self.joint = joint
        self.role = role
        self.__wrapped__ = joint.transform  # Messages show this step under the transform's name.

    def __repr__(self) -> str:
        return f"{self.joint!r}.{self.role}"
