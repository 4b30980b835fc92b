"""The .beton file: opened through FFCV's reader, checked, and located in memory."""
