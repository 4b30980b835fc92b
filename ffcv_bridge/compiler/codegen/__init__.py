"""Lowers descriptions to a program of kernels, independently of batches, files and threads."""
