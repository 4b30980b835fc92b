"""Kernels that compute each pixel from its neighbours."""
