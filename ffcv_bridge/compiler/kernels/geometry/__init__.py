"""Kernels that move pixels: crops, flips, resizes and warps."""
