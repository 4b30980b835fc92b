"""Adapter for plain torch modules. They are opaque, except that `nn.Sequential` is split up."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from ffcv_bridge.adapters.base import Adapter, name_exact_class
from ffcv_bridge.adapters.settings import Reader


class TorchAdapter(Adapter):
    package = "torch"
    readers: ClassVar[Mapping[str, Reader]] = {"Identity": lambda settings, given: ()}
    containers = ("Sequential",)

    def owns(self, transform: object) -> bool:
        return isinstance(transform, torch.nn.Module)

    def name_class(self, transform: object) -> str | None:
        return name_exact_class(transform, "torch.nn")

    def split(self, transform: Any) -> Sequence[Any] | None:
        return list(transform) if self.name_class(transform) in self.containers else None
