"""timm's transforms. `create_transform` puts them in a torchvision `Compose`."""

from typing import Any

from ffcv_bridge.adapters.base import Adapter, name_exact_class
from ffcv_bridge.adapters.descriptions import Description, Pointwise
from ffcv_bridge.adapters.samples import Kind


class TimmAdapter(Adapter):
    package = "timm.data"

    def list_kinds(self, transform: Any) -> tuple[Kind, ...]:
        if name_exact_class(transform, "timm.data.random_erasing") == "RandomErasing":
            return ("tensor",)
        return ("pil", "tensor")

    def ignores(self, transform: Any, kind: Kind | None) -> bool:
        # It would leave a uint8 tensor unscaled.
        return kind == "tensor" and type(transform).__name__ == "MaybeToTensor"

    def read(self, transform: Any, kind: Kind) -> tuple[Description, ...]:
        name = name_exact_class(transform, "timm.data.transforms")
        if name in ("MaybeToTensor", "MaybePILToTensor"):
            return (Pointwise(),)
        return super().read(transform, kind)
