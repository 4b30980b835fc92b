"""Descriptions of warps that are not affine."""
