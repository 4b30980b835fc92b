"""Adapters: how to recognise, call and describe the transforms of each supported library.

Nothing here imports FFCV, Numba or a transform library, so worker processes can use all of it.
To add a library, write a module with an `Adapter` and list it in `registry.py`.
"""
