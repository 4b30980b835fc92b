"""Runs the user's own code for every sample, on an image whose pixels are computed only on demand.

Library calls append nodes to the image (`nodes.py`, `lazy_image.py`). A copy of the code
(`substitution.py`) holds stand-ins for library transforms, and overrides for library functions.
Nothing in the process is patched. `tracer.py` puts these together.
"""
