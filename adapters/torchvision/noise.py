"""Readers of torchvision's noise."""

from ffcv_bridge.adapters.base import Reader

READERS: dict[str, Reader] = {}
