"""Kernels that compute new values: tone curves, colour, blur, painting and look-up tables."""
