"""Compares kernels with the transforms that they replace, before they are used."""
