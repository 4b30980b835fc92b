"""Measures and examines pipelines and datasets, for the command line and for developers."""
