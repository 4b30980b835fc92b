"""Readers of albumentations' blurs and sharpening."""

from ffcv_bridge.adapters.base import Reader

READERS: dict[str, Reader] = {}
