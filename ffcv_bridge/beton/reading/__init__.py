"""Reads .beton files: opens them with FFCV's reader, validates them and locates each sample."""
