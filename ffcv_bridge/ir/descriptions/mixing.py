"""Descriptions of effects that blend several images."""
