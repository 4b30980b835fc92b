"""Runs per-sample Python on lazy images and tensors: the libraries draw, kernels make the pixels.

Hooks stand on the library functions that touch pixels. A transform's own Python runs, reads its own
settings and draws its own numbers, and ends in such a function with plain numbers. The hook records
that call as a node. Whatever else uses the pixels makes them first, so a missed hook only
costs time.
"""
