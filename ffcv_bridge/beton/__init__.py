"""FFCV's dataset format and our index of it: reading and writing."""
