"""Orders work on CUDA devices between the loader's threads and the caller's.

Each task that leaves a result on a device records an event, and whatever reads that result makes
its own stream wait for the event. No thread blocks on any stream, including the training one.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from ffcv_bridge.loading.runtime.batch import InFlightBatch, Pending
from ffcv_bridge.utils.trees import list_leaves


def resolve_device(device: torch.device | str | int) -> torch.device:
    """Add the index of the current device, if `device` has none. Raises if it does not exist."""
    return torch.empty(0, device=device).device


class Streams:
    """One stream for each CUDA device that a plan uses. Without such a device it does nothing.

    Create it on the program's thread, whose current GPU is what "cuda" means from then on.
    """

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        gpus = {resolve_device(device) for device in devices if device.type == "cuda"}
        # The device of the last stream stays current in `use`.
        ordered = sorted(gpus, key=lambda gpu: gpu.index == self._current)
        self._streams = list(map(_find_stream, ordered))

    def select_device(self) -> None:
        """Give a new thread the program's current GPU, for steps that use it by themselves."""
        if self._current:  # A thread starts on GPU 0, and selecting that would open a context.
            torch.cuda.set_device(self._current)

    def use(self) -> AbstractContextManager[None]:
        """Put a loader thread's work on our streams, so that it overlaps the training step."""
        return self._enter_streams() if self._streams else nullcontext()

    @contextmanager
    def _enter_streams(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stream in self._streams:
                # A new thread starts on GPU 0, where entering a stream would open a context.
                torch.cuda.set_device(stream.device)
                stack.enter_context(torch.cuda.stream(stream))
            yield

    def track(self, batch: InFlightBatch) -> Any:
        """Return the batch's values, as a mapping that is safe to use on the current streams."""
        return _TrackedValues(batch, self._streams) if self._streams else batch.values


@dataclass(frozen=True)
class _TrackedValues:
    batch: InFlightBatch
    streams: list[torch.cuda.Stream]

    def __setitem__(self, step: object, value: object) -> None:
        self.batch.values[step] = value
        if not (isinstance(value, Pending) or all(map(_is_on_host, list_leaves(value)))):
            current = [torch.cuda.current_stream(own.device) for own in self.streams]
            self.batch.events[step] = [stream.record_event() for stream in current]

    def __getitem__(self, step: object) -> object:
        """Wait for the value's events, and keep its memory until the current streams are done."""
        value = self.batch.values[step]
        if events := self.batch.events.get(step):
            for stream, event in zip(self.streams, events, strict=True):
                torch.cuda.current_stream(stream.device).wait_event(event)
            for leaf in list_leaves(value):
                if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                    leaf.record_stream(torch.cuda.current_stream(leaf.device))
        return value

    def __delitem__(self, step: object) -> None:
        del self.batch.values[step]


@cache
def _find_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a device's stream. It is reused, as torch caches freed memory for each stream."""
    return torch.cuda.Stream(device)


def _is_on_host(leaf: object) -> bool:
    """Whether a value is surely in host memory. A user's object may hold device tensors."""
    return leaf.is_cpu if isinstance(leaf, torch.Tensor) else isinstance(leaf, np.ndarray)
