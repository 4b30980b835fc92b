"""Writes records to a .beton dataset."""
