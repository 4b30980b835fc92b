"""Lowers descriptions to programs of kernels."""
