"""Finds the adapter for a transform."""

from typing import Any

from ffcv_bridge.adapters.albumentations.adapter import AlbumentationsAdapter
from ffcv_bridge.adapters.base import Adapter
from ffcv_bridge.adapters.kornia import KorniaAdapter
from ffcv_bridge.adapters.timm.adapter import TimmAdapter
from ffcv_bridge.adapters.torch import TorchAdapter
from ffcv_bridge.adapters.torchvision.adapter import TorchvisionAdapter

# The more specific come first: timm extends torchvision's classes, and most extend torch's.
ADAPTERS = (
    TimmAdapter(),
    TorchvisionAdapter(),
    AlbumentationsAdapter(),
    KorniaAdapter(),
    TorchAdapter(),
)
LIBRARIES = frozenset(adapter.package.partition(".")[0] for adapter in ADAPTERS)

_UNKNOWN = Adapter()


def find_adapter(transform: Any) -> Adapter:
    return next((adapter for adapter in ADAPTERS if adapter.owns(transform)), _UNKNOWN)


def find_joint_adapter(transform: Any) -> Adapter:
    """The adapter that hands it masks and boxes. The user's own code gets them as v2 would."""
    adapter = find_adapter(transform)
    return adapter if adapter.mask_kind else TorchvisionAdapter()
