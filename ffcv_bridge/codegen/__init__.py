"""Lowers descriptions to a program of kernels. It needs no batch, file or thread."""
