"""Adapters: how to recognise, call and describe the transforms of each supported library.

Nothing here imports FFCV or a transform library, and only `parity` imports Numba.
To add a library, write a module with an `Adapter` and list it in `registry.py`.
"""
