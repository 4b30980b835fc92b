"""Inference for the members of a `Joint`."""
