"""Readers of albumentations' warps that are not affine."""

from ffcv_bridge.adapters.base import Reader

READERS: dict[str, Reader] = {}
