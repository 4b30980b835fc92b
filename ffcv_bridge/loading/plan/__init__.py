"""Turns the user's pipelines into a schedule, by passes over one graph. See `passes.py`."""
