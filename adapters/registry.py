"""Finds the adapter for a transform."""

from ffcv_bridge.adapters.albumentations.adapter import AlbumentationsAdapter
from ffcv_bridge.adapters.albumentationsx.adapter import AlbumentationsXAdapter
from ffcv_bridge.adapters.base import Adapter, JointAdapter
from ffcv_bridge.adapters.kornia import KorniaAdapter
from ffcv_bridge.adapters.timm.adapter import TimmAdapter
from ffcv_bridge.adapters.torch import TorchAdapter
from ffcv_bridge.adapters.torchvision.adapter import TorchvisionAdapter
from ffcv_bridge.adapters.transformers import TransformersAdapter

# Most specific first: timm subclasses torchvision's classes, and most libraries subclass torch's.
ADAPTERS = (
    TimmAdapter(),
    TorchvisionAdapter(),
    AlbumentationsXAdapter(),
    AlbumentationsAdapter(),
    KorniaAdapter(),
    TransformersAdapter(),
    TorchAdapter(),
)
LIBRARIES = frozenset(adapter.package.partition(".")[0] for adapter in ADAPTERS)

_UNKNOWN = Adapter()


def find_adapter(transform: object) -> Adapter:
    return next((adapter for adapter in ADAPTERS if adapter.owns(transform)), _UNKNOWN)


def find_joint_adapter(transform: object) -> JointAdapter:
    """The adapter that passes masks and boxes to `transform`. User code gets v2's convention."""
    adapter = find_adapter(transform)
    return adapter if isinstance(adapter, JointAdapter) else TorchvisionAdapter()
