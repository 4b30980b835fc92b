"""Orders work on CUDA devices between the loader's threads and the caller's."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from ffcv_bridge.runtime.slots import map_leaves


class Streams:
    """A stream for each CUDA device that a plan uses. With no such device, it does nothing."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = [_find_stream(each) for each in devices if each.type == "cuda"]

    @contextmanager
    def use(self, values: Any) -> Iterator[None]:
        """Run a background stage on our streams, beside the training step, and wait for it."""
        with ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(torch.cuda.stream(stream))
            with self.share(values):
                yield

    @contextmanager
    def share(self, values: Any) -> Iterator[None]:
        """Run a stage on the current streams. Afterwards its results are ready for any other."""
        self.hand_over(values)
        yield
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).synchronize()

    def hand_over(self, values: Any) -> None:
        """Keep torch from reusing the memory of `values` while the current stream may need it."""
        if self._streams:
            map_leaves(_record, values)


@cache
def _find_stream(device: torch.device) -> Any:
    """torch keeps freed memory for each stream, so a new one for each epoch would add to it."""
    return torch.cuda.Stream(device)


def _record(leaf: Any) -> None:
    if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
        leaf.record_stream(torch.cuda.current_stream(leaf.device))
