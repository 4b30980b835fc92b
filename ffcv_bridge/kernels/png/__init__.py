"""Decodes batches of PNG files without the GIL. A library inflates, and kernels do the rest."""
