"""The compiled loops, and the small machine that runs a list of them on each sample.

A kernel takes a `frame`, which is one sample in progress, and its own `settings`. All kernels share
that calling convention, so a pipeline is a table of addresses and costs no compilation of its own.
"""
