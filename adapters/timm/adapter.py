"""Recognises timm's transforms, and splits its policies into their ops."""

from typing import Any

import torch

from ffcv_bridge.adapters.base import Adapter, inherits, name_exact_class
from ffcv_bridge.adapters.settings import Setting
from ffcv_bridge.adapters.timm import mixing, policies, transforms
from ffcv_bridge.compiler.ir.batch_mixes import MixerReading
from ffcv_bridge.compiler.ir.descriptions import Choice
from ffcv_bridge.compiler.ir.samples import Kind


class TimmAdapter(Adapter):
    package = "timm.data"
    readers = transforms.READERS | policies.READERS
    containers = ("AutoAugment", "RandAugment")
    drawing_modules = (policies.MODULE, "timm.data.random_erasing", "timm.data.transforms")
    mixes_in_pairs = True

    def name_class(self, transform: object) -> str | None:
        module = type(transform).__module__
        return name_exact_class(transform, module) if module in self.drawing_modules else None

    def list_kinds(self, transform: object) -> tuple[Kind, ...]:
        return ("tensor",) if self.name_class(transform) == "RandomErasing" else ("pil", "tensor")

    def ignores(self, transform: object, kind: Kind | None) -> bool:
        # MaybeToTensor would return a uint8 tensor unscaled.
        return kind == "tensor" and type(transform).__name__ == "MaybeToTensor"

    def mixes_labels(self, transform: object) -> bool:
        return inherits(transform, "Mixup")

    def check_mixing(self, transform: object, labels: torch.Tensor) -> None:
        if self.is_own_class(transform, "FastCollateMixup"):
            raise TypeError("it is a collate_fn. Use timm's Mixup, with the same settings")
        is_classes = labels.ndim == 1 and not labels.is_floating_point()
        if not (is_classes or getattr(transform, "multi_label", False)):
            raise TypeError("it takes one integer class for each image. For vectors, use v2.MixUp")

    def read_mixer(self, transform: object) -> MixerReading:
        return mixing.read_mixup(transform)

    def choose(self, transform: Any) -> Choice | None:
        name = self.name_class(transform)
        if name == "AutoAugment":
            return Choice.evenly(transform.policy)
        if name != "RandAugment":
            return None
        options = tuple((op,) for op in transform.ops)
        count = Setting("num_layers", transform.num_layers).integer(low=0)
        if transform.choice_weights is None:
            return Choice.evenly(options, count=count)
        weights = Setting("choice_weights", list(transform.choice_weights)).numbers(low=0)
        return Choice(options, tuple(weights), count, replace=False)
