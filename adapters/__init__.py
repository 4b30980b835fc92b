"""What we know about each transform library: how to recognise, call and read its objects.

Nothing here imports FFCV, Numba or a transform library, so worker processes can use all of it.
To add a library, write a module with an `Adapter` and list it in `registry.py`.
"""
