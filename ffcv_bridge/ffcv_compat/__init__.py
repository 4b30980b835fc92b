"""What needs FFCV itself. Its modules are imported only if FFCV is installed."""

try:
    from ffcv import Loader as LoaderBase
except (ImportError, OSError):  # `ffcv-bridge doctor` reports a broken installation.
    LoaderBase = object

HAS_FFCV = LoaderBase is not object

__all__ = ["HAS_FFCV", "LoaderBase"]
