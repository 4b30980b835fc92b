"""albumentations' operations and compositions, which take HWC arrays by keyword."""

import copy
import random
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ffcv_bridge.adapters.base import Adapter, name_exact_class
from ffcv_bridge.adapters.samples import Kind


class AlbumentationsAdapter(Adapter):
    package = "albumentations"

    def owns(self, transform: Any) -> bool:
        library = sys.modules.get(self.package)
        return library is not None and isinstance(
            transform, (library.BasicTransform, library.BaseCompose)
        )

    def list_kinds(self, transform: Any) -> tuple[Kind, ...]:
        return ("numpy",)

    def split(self, transform: Any) -> Sequence[Any] | None:
        is_plain = (
            name_exact_class(transform, self.package) == "Compose"
            and transform.p >= 1
            and not transform.processors
            and all(self.owns(member) for member in transform.transforms)
        )
        return transform.transforms if is_plain else None

    def isolate(self, transform: Any) -> Any:
        transform = copy.deepcopy(transform)  # Each call stores its parameters on the transform.
        if hasattr(transform, "set_random_state"):
            # One pair of generators for all members is quicker to seed than a pair for each.
            transform.set_random_state(np.random.default_rng(), random.Random())
        return transform

    def call(self, transform: Any, sample: Any) -> Any:
        return transform(image=sample)["image"]

    def read_statistics(self, transform: Any) -> tuple[Any, Any] | None:
        if name_exact_class(transform, self.package) != "Normalize":
            return None
        if getattr(transform, "normalization", "standard") != "standard":
            return None
        peak = transform.max_pixel_value
        return np.multiply(transform.mean, peak), np.multiply(transform.std, peak)
