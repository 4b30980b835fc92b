"""Any transform, anywhere in an FFCV pipeline, unchanged and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from ffcv_bridge.adapters.registration import register
from ffcv_bridge.loading.steps import Decode, Joint, Views
from ffcv_bridge.utils.errors import DataError, PipelineError, TransformError
from ffcv_bridge.utils.installation import find_remedy

if TYPE_CHECKING:
    from ffcv_bridge.beton.writing.write import write
    from ffcv_bridge.compiling import compile
    from ffcv_bridge.loader import Loader
    from ffcv_bridge.torch_dataset import Dataset
    from ffcv_bridge.wrapping import wrap

__all__ = [
    "DataError",
    "Dataset",
    "Decode",
    "Joint",
    "Loader",
    "PipelineError",
    "TransformError",
    "Views",
    "compile",
    "register",
    "wrap",
    "write",
]

# torch takes seconds to import, and neither worker processes nor `--help` need it.
_LAZY = {
    "Loader": "loader",
    "compile": "compiling",
    "wrap": "wrapping",
    "write": "beton.writing.write",
    "Dataset": "torch_dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import torch

    threads = torch.get_num_threads()
    try:
        module = importlib.import_module(f"{__name__}.{_LAZY[name]}")
    except (ImportError, OSError) as error:
        raise ImportError(f"{error}. {find_remedy(str(error))}") from error
    if torch.get_num_threads() != threads:  # Importing FFCV sets it to 1.
        torch.set_num_threads(threads)
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
