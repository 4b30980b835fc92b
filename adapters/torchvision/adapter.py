"""Recognises torchvision's transforms, and splits up its compositions."""

from collections.abc import Sequence, Set
from typing import Any

import torch

from ffcv_bridge.adapters.base import JointAdapter, inherits, name_exact_class
from ffcv_bridge.adapters.settings import Setting
from ffcv_bridge.adapters.torchvision import geometry, mixing, policies, targets, values
from ffcv_bridge.adapters.torchvision.settings import V1, V2, is_v2
from ffcv_bridge.compiler.ir.batch_mixes import MixerReading
from ffcv_bridge.compiler.ir.descriptions import Choice, Declined, Reading
from ffcv_bridge.compiler.ir.roles import EVERYTHING, Role, Targets
from ffcv_bridge.compiler.ir.samples import Kind
from ffcv_bridge.compiler.ir.spec import InputSpec

# The sample kinds that these classes accept. On others they do nothing, or raise for some draws.
_KINDS: dict[str, tuple[Kind, ...]] = {
    "ConvertImageDtype": ("tensor",),
    "Normalize": ("tensor",),
    "RandomErasing": ("tensor",),
    "ToDtype": ("tensor",),
    "ToPILImage": ("numpy", "tensor"),
    "ToTensor": ("pil", "numpy"),
}
_CONVERTING = ("Lambda", "PILToTensor", "ToImage", "ToTensor")


class TorchvisionAdapter(JointAdapter):
    package = V1
    readers = geometry.READERS | values.READERS | policies.READERS
    containers = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
    drawing_modules = (f"{V1}.transforms",)
    mask_kind = "tensor"

    def name_class(self, transform: object) -> str | None:
        return name_exact_class(transform, V2 if is_v2(transform) else V1)

    def list_kinds(self, transform: object) -> tuple[Kind, ...] | None:
        name = type(transform).__name__
        if not self.is_own_class(transform):
            return ("pil", "tensor")
        children = getattr(transform, "transforms", ())
        # The children up to the first conversion or function get the composition's own input.
        for child in children:
            if not self.is_own_class(child) or type(child).__name__ in _CONVERTING:
                break
            if _KINDS.get(type(child).__name__) == ("tensor",):
                return ("tensor",)
        return None if name == "Lambda" else _KINDS.get(name, ("pil", "tensor"))

    def ignores(self, transform: object, kind: Kind | None) -> bool:
        name = type(transform).__name__
        if not is_v2(transform) or name == "Lambda":
            return False
        if name in ("ToTensor", "PILToTensor"):
            return kind == "tensor" or (name, kind) == ("PILToTensor", "numpy")
        if kind == "numpy":
            return name not in ("ToImage", "ToPILImage")
        return kind == "pil" and name in ("ToDtype", "ConvertImageDtype")

    def mixes_labels(self, transform: object) -> bool:
        children = getattr(transform, "transforms", ())
        return inherits(transform, "MixUp", "CutMix") or any(map(self.mixes_labels, children))

    def misreads(self, transform: object, pil_mode: str | None) -> bool:
        return pil_mode == "I;16" and type(transform).__name__ == "ToTensor"  # Reads it as int16.

    def split(self, transform: Any) -> Sequence[Any] | None:
        return transform.transforms if self.name_class(transform) == "Compose" else None

    def choose(self, transform: Any) -> Choice | None:
        name = self.name_class(transform)
        if name == "RandomApply":
            return Choice.gate(Setting("p", transform.p).number(), transform.transforms)
        if name not in ("RandomChoice", "RandomOrder"):
            return None
        options = tuple((child,) for child in transform.transforms)
        if name == "RandomOrder":
            return Choice.evenly(options, count=len(options), replace=False)
        if transform.p is None:
            return Choice.evenly(options)
        return Choice(options, tuple(Setting("p", transform.p).numbers(low=0)))

    def draws_from_torch_alone(self, transform: object) -> bool:
        if self.name_class(transform) is None or hasattr(transform, "transforms"):
            return False
        return not any(hasattr(transform, name) for name in ("lambd", "labels_getter"))

    def read(self, transform: object, given: InputSpec) -> Reading:
        if given.is_mask and type(transform).__name__ in policies.READERS:
            raise Declined("it takes no masks")
        return super().read(transform, given)

    def read_mixer(self, transform: object) -> MixerReading:
        return mixing.read_mixer(transform)

    def read_statistics(self, transform: Any) -> tuple[Any, Any] | None:
        is_normalize = self.is_own_class(transform, "Normalize")
        return (transform.mean, transform.std) if is_normalize else None

    def check_roles(self, transform: object, roles: Set[Role]) -> None:
        if not is_v2(transform):
            raise Declined("it takes only an image. Use torchvision.transforms.v2")

    def list_changed(self, transform: object) -> frozenset[Role]:
        if not is_v2(transform):
            return EVERYTHING
        return targets.list_changed(transform, self.name_class(transform))

    def find_image_class(self) -> type[torch.Tensor]:
        return targets.find_classes().Image

    def call_jointly(self, transform: object, given: Targets) -> Targets:
        if "keypoints" in given.points and not hasattr(targets.find_classes(), "KeyPoints"):
            raise TypeError("keypoints need torchvision 0.23. Upgrade it, or use albumentations")
        return targets.call(transform, given)
