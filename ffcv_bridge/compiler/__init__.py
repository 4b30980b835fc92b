"""Descriptions, kernels, decoders and code generation. It knows no file, batch or thread."""
