"""Errors, and small helpers that know nothing of images."""
