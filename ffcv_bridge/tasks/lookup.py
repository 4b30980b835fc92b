"""FFCV's `NormalizeImage` on a device, with torch alone. FFCV's own needs cupy there."""

from dataclasses import dataclass

import torch

from ffcv_bridge.runtime.job import Job


@dataclass(frozen=True)
class LookUp:
    """Replaces each level of a uint8 RGB batch with `table[level, channel]`."""

    table: torch.Tensor
    channel_axis: int

    def run(self, job: Job, batch: torch.Tensor) -> torch.Tensor:
        places = batch.movedim(self.channel_axis, 3).int().mul_(3)
        places += torch.arange(3, dtype=torch.int32, device=batch.device)
        values = self.table.flatten().index_select(0, places.flatten())
        return values.view(places.shape).movedim(3, self.channel_axis)
