"""Reads .beton files: validates them, locates each sample and parses its values."""
