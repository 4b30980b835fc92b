"""Descriptions of random noise."""
