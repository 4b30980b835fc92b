"""Adapter for albumentations, whose transforms take HWC arrays as keyword arguments."""
