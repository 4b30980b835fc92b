"""Recognises and calls AlbumentationsX's transforms, where that differs from albumentations."""

import sys
from collections.abc import Set
from typing import Any

import numpy as np

from ffcv_bridge.adapters.albumentations.adapter import AlbumentationsAdapter
from ffcv_bridge.adapters.albumentationsx import generators
from ffcv_bridge.adapters.albumentationsx.settings import translate_readers
from ffcv_bridge.compiler.ir.descriptions import Declined, Reading
from ffcv_bridge.compiler.ir.roles import Role
from ffcv_bridge.compiler.ir.spec import InputSpec


class AlbumentationsXAdapter(AlbumentationsAdapter):
    distribution = "albumentationsx"
    readers = translate_readers(AlbumentationsAdapter.readers)
    call_state = AlbumentationsAdapter.call_state | generators.ATTRIBUTES
    hooks_children = False

    def owns(self, transform: object) -> bool:
        return generators.MODULE in sys.modules and super().owns(transform)

    def name_class(self, transform: object) -> str | None:
        # These settings of a Compose tie targets together, which its children cannot do alone.
        binds = any(
            getattr(transform, name, None) for name in ("_frame_binding", "_instance_binding")
        )
        return None if binds else super().name_class(transform)

    def _owns_children(self, composition: Any) -> bool:
        # A composition never runs a child's own `__call__`, but a step of a pipeline would.
        modules = (type(child).__call__.__module__ for child in composition.transforms)
        is_plain = all(str(name).startswith(f"{self.package}.") for name in modules)
        return is_plain and super()._owns_children(composition)

    def _ignores_forcing(self, composition: object) -> bool:
        return False

    def find_generators(self, transform: object) -> tuple[Any, Any]:
        numpy, python = generators.bind_to_thread(transform, transform)
        return python, numpy

    def read(self, transform: object, given: InputSpec) -> Reading:
        if given.is_mask and _relabels_masks(transform):
            raise Declined("there is no kernel for semantic_mask_label_mappings")
        return super().read(transform, given)

    def check_roles(self, transform: Any, roles: Set[Role]) -> None:
        super().check_roles(transform, roles)
        if "keypoints" in roles and transform.processors["keypoints"].params.label_mapping:
            raise Declined(
                "its label_mapping reorders keypoints by their labels, which a Joint does not "
                "pass to it. Call it in a function, and give that a .target"
            )

    def invoke(self, transform: Any, data: dict[str, Any]) -> Any:
        """Give 2-D images and masks a channel axis during the call.

        Transforms rely on the outermost Compose for that, and we call them without it.
        """
        pixels = [key for key in data if key.startswith(("image", "mask"))]
        flat = [key for key in pixels if isinstance(data[key], np.ndarray) and data[key].ndim == 2]
        result = transform(**data | {key: data[key][..., None] for key in flat})
        for key in flat:
            is_image_tensor = key.startswith("image") and not isinstance(result[key], np.ndarray)
            if result[key].shape[2:] == (1,) and not is_image_tensor:
                result[key] = result[key][..., 0]
        return result


def _relabels_masks(transform: object) -> bool:
    """Whether it swaps labels, such as left and right. Mappings are keyed by the kind of flip."""
    name = type(transform).__name__
    mappings = getattr(transform, "_semantic_mask_label_mappings", {})
    return bool(mappings if name in ("D4", "SquareSymmetry") else mappings.get(name))
