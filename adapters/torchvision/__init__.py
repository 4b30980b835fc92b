"""Adapter for torchvision's transforms, v1 and v2."""
