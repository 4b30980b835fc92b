"""Writes images to a .beton dataset."""
