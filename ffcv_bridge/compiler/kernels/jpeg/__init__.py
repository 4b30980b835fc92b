"""Decodes JPEGs in C, for kernels and for Python. `jpeg.h` is the interface."""
