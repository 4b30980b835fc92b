"""From the user's lists to a schedule: read, infer, lower, synchronize. See `passes.py`."""
