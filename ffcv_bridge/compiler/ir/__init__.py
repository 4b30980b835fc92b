"""The intermediate representation: expressions, descriptions, sample specs and their printer.

Everything here is plain data, and imports neither FFCV nor Numba.
"""
