"""Plain torch modules. The user's own are of unknown origin, but `nn.Sequential` comes apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ffcv_bridge.adapters.base import Adapter, InputSpec, Reader, name_exact_class
from ffcv_bridge.ir.descriptions import LookUpTable, Reading


@dataclass(frozen=True)
class Cast:
    """FFCV's `Convert` as a transform, so that it can share a table with the steps after it."""

    dtype: torch.dtype

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype)


class TorchAdapter(Adapter):
    package = "torch"
    readers: ClassVar[Mapping[str, Reader]] = {"Identity": lambda transform, given: ()}
    containers = ("Sequential",)

    def owns(self, transform: Any) -> bool:
        return isinstance(transform, torch.nn.Module | Cast)

    def name_class(self, transform: Any) -> str | None:
        return name_exact_class(transform, "torch.nn")

    def split(self, transform: Any) -> Sequence[Any] | None:
        return list(transform) if self.name_class(transform) in self.containers else None

    def read(self, transform: Any, given: InputSpec) -> Reading:
        return (LookUpTable(),) if isinstance(transform, Cast) else super().read(transform, given)
