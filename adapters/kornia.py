"""Adapter for kornia's modules and functions, which take batches of floats in 0..1."""

from typing import Any

import torch

from ffcv_bridge.adapters.base import Adapter
from ffcv_bridge.ir.samples import Kind


class KorniaAdapter(Adapter):
    package = "kornia"
    wants_unit_range = True
    stores_parameters = True

    def list_kinds(self, transform: Any) -> tuple[Kind, ...]:
        return ("tensor",)

    def mixes_samples(self, transform: Any) -> bool:
        modules = transform.modules() if isinstance(transform, torch.nn.Module) else ()
        classes = (cls for module in modules for cls in type(module).__mro__)
        return any(cls.__name__.startswith("MixAugmentationBase") for cls in classes)

    def call(self, transform: Any, sample: Any) -> Any:
        if sample.ndim != 3:
            return transform(sample)
        result = transform(sample[None])
        is_batch = isinstance(result, torch.Tensor) and result.ndim > 0 and len(result) == 1
        return result[0] if is_batch else result

    def read_statistics(self, transform: Any) -> tuple[Any, Any] | None:
        if not self.is_own_class(transform, "Normalize"):
            return None
        settings = getattr(transform, "flags", None)  # Only in `augmentation`, not in `enhance`.
        return (settings["mean"], settings["std"]) if settings else (transform.mean, transform.std)
