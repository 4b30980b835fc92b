"""The order in which an epoch visits the samples."""

from typing import Any

import numpy as np
from ffcv.loader.loader import ORDER_MAP, OrderOption
from ffcv.traversal_order import QuasiRandom as StockQuasiRandom
from ffcv.traversal_order.base import TraversalOrder

from ffcv_bridge.dataset.checks import refuse_file

_LONGEST_REPLAY = 100  # Epochs.


class QuasiRandom(StockQuasiRandom):
    """FFCV's order, as a function of seed and epoch, which resuming needs.

    FFCV shuffles one table over and over, so an epoch's order depends on all before it. We replay
    those shuffles, and start from the unshuffled table again now and then to keep that short.
    """

    def __init__(self, loader: Any) -> None:
        if len(np.unique(loader.indices)) < len(loader.indices):
            raise ValueError(
                "QUASI_RANDOM cannot repeat a sample. Use RANDOM, or distinct indices."
            )
        super().__init__(loader)
        self._unshuffled = self.page_to_samples_array.copy()
        self._last: tuple[int, int, np.ndarray] | None = None
        is_listed = np.arange(self._unshuffled.shape[1]) < self.page_sizes[:, None]
        if not np.array_equal(np.sort(self._unshuffled[is_listed]), np.sort(self.indices)):
            raise refuse_file(loader.fname, "its allocation table does not give each sample a page")

    def sample_order(self, epoch: int) -> np.ndarray:
        first = epoch - epoch % _LONGEST_REPLAY
        if self._last is None or self._last[0] != self.seed or not first <= self._last[1] <= epoch:
            self.page_to_samples_array[:] = self._unshuffled
            # FFCV's loader asks for the first order twice.
            self._last = self.seed, first - 1, super().sample_order(first)
        for number in range(self._last[1] + 1, epoch + 1):
            self._last = self.seed, number, super().sample_order(number)
        return self._last[2]


def find_order_class(order: Any) -> Any:
    if isinstance(order, type) and issubclass(order, TraversalOrder):
        return order
    if not isinstance(order, OrderOption):
        raise ValueError(
            "order must be one of ffcv.loader.OrderOption or a subclass of TraversalOrder, "
            f"not {order!r}."
        )
    return QuasiRandom if order is OrderOption.QUASI_RANDOM else ORDER_MAP[order]
