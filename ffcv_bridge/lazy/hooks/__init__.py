"""Installs the hooks for each library that the program has imported."""

import contextlib
import sys

from ffcv_bridge.adapters.base import UNEXPECTED_RELEASE
from ffcv_bridge.lazy.hooks import (
    albumentations,
    data_loader,
    dynamo,
    files,
    opencv,
    pillow,
    torchvision,
    transformers,
)
from ffcv_bridge.utils.locks import make_global_lock

_pending = {
    **pillow.INSTALLERS,
    **files.INSTALLERS,
    **opencv.INSTALLERS,
    **data_loader.INSTALLERS,
    **torchvision.INSTALLERS,
    **albumentations.INSTALLERS,
    **transformers.INSTALLERS,
    **dynamo.INSTALLERS,
}
_lock = make_global_lock()
_module_count = 0


def install_hooks() -> None:
    """This is quick, unless a module has been imported since the last call."""
    global _module_count
    if len(sys.modules) == _module_count:
        return
    with _lock:
        count = len(sys.modules)
        for name in [name for name in _pending if sys.modules.get(name)]:
            module = sys.modules[name]
            if getattr(module.__spec__, "_initializing", False):
                count = 0  # Another thread is still importing it.
            else:
                with contextlib.suppress(*UNEXPECTED_RELEASE):  # A missed hook only costs time.
                    _pending.pop(name)(module)
        _module_count = count
