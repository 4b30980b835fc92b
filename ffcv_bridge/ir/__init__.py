"""The intermediate representation: expressions, descriptions, sample specs and their printer.

It is plain data, and imports neither FFCV nor Numba.
"""
