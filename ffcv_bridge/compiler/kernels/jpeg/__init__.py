"""Kernels that decode JPEGs, and check their entropy-coded data."""
