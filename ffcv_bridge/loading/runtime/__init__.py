"""Runs a plan: threads, worker processes, buffers, errors and shutdown."""
