"""Copies batches to a GPU straight from the buffers that kernels and workers wrote them to.

Only a copy from pinned memory overlaps other work. So a block is pinned the first time that a batch
is sent from it, and stays pinned for as long as it is reused. That is done only to blocks that
never reach the user: see `plan/uploads.py`. Other batches pass through torch's pinned memory.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from ffcv_bridge.loading.workers.buffers import Block, Buffers

_WORTH_PINNING = 1 << 20  # Bytes. Smaller tensors are copied to torch's own pinned memory.
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


class Uploads:
    """Starts copies to devices, and keeps each source alive until its copy has finished."""

    def __init__(self) -> None:
        self._running: list[tuple[torch.cuda.Event, torch.Tensor]] = []  # With each source.
        self._can_pin = True
        self._lock = threading.Lock()

    def send(self, tensor: torch.Tensor, device: torch.device, buffers: Buffers) -> torch.Tensor:
        if tensor.is_cpu and device.type == "cpu":
            return tensor
        if not (tensor.is_cpu and device.type == "cuda"):
            return tensor.to(device)
        block = buffers.find_block(tensor.data_ptr())
        if block is not None and block.is_for_upload and tensor.nbytes >= _WORTH_PINNING:
            self._pin(block, device)
        if block is None or block.unpin is None:
            return tensor.pin_memory().to(device, non_blocking=True)  # torch keeps its copy alive.
        result = tensor.to(device, non_blocking=True)
        event = torch.cuda.current_stream(device).record_event()
        with self._lock:
            self._running = [upload for upload in self._running if not upload[0].query()]
            self._running.append((event, tensor))
        return result

    def close(self) -> None:
        while self._running:
            self._running[-1][0].synchronize()
            self._running.pop()

    def _pin(self, block: Block, device: torch.device) -> None:
        with self._lock:
            if block.unpin is None and self._can_pin:
                block.unpin = _register(block.addresses, device)
                self._can_pin = block.unpin is not None


def _register(addresses: range, device: torch.device) -> Callable[[], None] | None:
    """Pin memory. Returns the function that undoes it, or None where the system refuses."""
    runtime: Any = torch.cuda.cudart()

    def unregister() -> None:
        with torch.cuda.device(device):  # The calling thread may have another current device.
            runtime.cudaHostUnregister(addresses.start)

    with torch.cuda.device(device):
        if int(runtime.cudaHostRegister(addresses.start, len(addresses), _PORTABLE)) == 0:
            return unregister
        # Clear CUDA's error, or the next kernel reports it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
    return None
