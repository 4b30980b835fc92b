"""Runs FFCV's `NormalizeImage` on a device with torch alone. FFCV's version needs cupy there."""

from dataclasses import dataclass

import torch

from ffcv_bridge.runtime.batch import InFlightBatch
from ffcv_bridge.runtime.tasks.base import Task, describe_batch, make_step_error


@dataclass(frozen=True)
class LookUp(Task):
    """Replaces each value of a uint8 RGB batch with `table[value, channel]`."""

    table: torch.Tensor
    channel_axis: int
    site: str = ""

    def run(self, batch: InFlightBatch, value: torch.Tensor) -> torch.Tensor:
        if value.dtype != torch.uint8 or value.shape[self.channel_axis :][:1] != (3,):
            error = TypeError(f"it takes uint8 RGB images, not {value.dtype} of {value.shape[1:]}")
            raise make_step_error(self.site, error, describe_batch(batch))
        places = value.movedim(self.channel_axis, 3).int().mul_(3)
        places += torch.arange(3, dtype=torch.int32, device=value.device)
        values = self.table.flatten().index_select(0, places.flatten())
        return values.view(places.shape).movedim(3, self.channel_axis)
