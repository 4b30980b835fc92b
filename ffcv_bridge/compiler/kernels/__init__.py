"""Kernels, which are compiled loops, and the small virtual machine that runs them on each sample.

A kernel takes a `frame`, the state of one sample, and its own `settings`. All kernels share that
calling convention, so a pipeline is a table of addresses and needs no compilation of its own.
"""
