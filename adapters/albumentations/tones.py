"""Readers of albumentations' tone curves and channel operations."""

from ffcv_bridge.adapters.base import Reader

READERS: dict[str, Reader] = {}
