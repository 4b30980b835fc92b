"""Tasks that mix the samples of a batch. Each takes the images and the labels, and returns both."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from ffcv_bridge.adapters.calling.torch_state import one_torch_thread
from ffcv_bridge.compiler.kernels.colour.mix_batch import can_mix, mix_images
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.tasks.base import Placement, Task
from ffcv_bridge.loading.runtime.tasks.python import CallOnBatch

_BYTES_PER_PART = 1 << 20  # For less, handing work to a thread takes longer than the work itself.


class CallMixer(CallOnBatch):
    """Calls a mixer in its library."""


@dataclass(frozen=True)
class MixInPlace(Task):
    """The library draws and mixes the labels on the stage's thread, and the pool mixes the images.

    Both calls run only library code, whose draws never touch the global generators.
    """

    record: CallOnBatch  # Returns a `MixLog` in place of the images.
    call: CallOnBatch  # For a batch that, unlike the probe, does not suit the kernel.

    placement = Placement.POOL

    def run(self, batch: InFlightBatch, images: Any, labels: object) -> object:
        if not can_mix(images) or len(images) != len(batch.indices):
            return self.call.run(batch, images, labels)
        with one_torch_thread():
            log, labels = self.record.run(batch, images, labels)
        if not log.mixes:
            return images, labels
        work = partial(mix_images, images, log.mixes)
        max_parts = 2 + images.nbytes // _BYTES_PER_PART
        return batch.spread(work, lambda _: (images, labels), max_parts)
