"""Calls a transform in its own library: converts its input, seeds it, and describes it.

Worker processes import this layer, so it imports neither FFCV nor Numba.
"""
