"""An HWC array that holds a node, for the way from one albumentations transform to the next.

The user's code never gets one, as OpenCV takes only real arrays. It is no `ndarray`, so code that
we have overlooked gets either the true pixels or an error.
"""

from typing import Any

import numpy as np

from ffcv_bridge.compiler.ir.samples import Deferred, Lazy, name_dtype
from ffcv_bridge.lazy.mimicry import Mimic
from ffcv_bridge.lazy.nodes import KERNEL_DTYPES, MAX_CHANNELS, Node
from ffcv_bridge.lazy.recording import note_forcing


class LazyArray(Lazy, metaclass=Mimic, mimics=np.ndarray):
    ndim = 3

    def __init__(self, node: Node, real: np.ndarray | None = None) -> None:
        self.node = node
        self.shape, self.dtype = node.describe_memory()
        self._real = real

    def _defer(self) -> Deferred:
        return self.node

    def _materialize(self, cause: str | None = None) -> np.ndarray:
        if self._real is None:
            if cause:
                note_forcing(cause, self.node)
            self._real = self.node.evaluate()
        return self._real

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._materialize("conversion to an array"), dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._materialize(f"ndarray.{name}"), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._materialize("pickling").__reduce_ex__(protocol)


def wrap_array(array: Any, is_borrowed: bool = False) -> Any:
    """Return a lazy snapshot of an image that kernels can take, or else the value itself.

    If it `is_borrowed`, it is not copied, so nothing may change it while a result is lazy.
    """
    if type(array) is not np.ndarray or array.ndim != 3 or not array.size:
        return array
    if array.shape[2] > MAX_CHANNELS or name_dtype(array.dtype) not in KERNEL_DTYPES:
        return array
    if is_borrowed and not array.flags.c_contiguous:
        return array
    return LazyArray(Node.of_pixels(array if is_borrowed else array.copy(), "numpy"), array)
