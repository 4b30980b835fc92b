"""Readers of albumentations' noise and erasing."""

from ffcv_bridge.adapters.base import Reader

READERS: dict[str, Reader] = {}
