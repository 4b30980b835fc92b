"""Tasks that apply a look-up table on a device, with torch alone."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ffcv_bridge.compiler.ir.samples import find_kind, name_dtype
from ffcv_bridge.compiler.ir.spec import SampleSpec
from ffcv_bridge.loading.runtime.batch import InFlightBatch
from ffcv_bridge.loading.runtime.tasks.arrange import Arrange
from ffcv_bridge.loading.runtime.tasks.base import Task, describe_batch, make_step_error
from ffcv_bridge.utils.caching import cached_property

# torch indexes with int32s, which would take four times the batch's memory if made all at once.
_MAX_INDICES = 1 << 23


def look_up(table: torch.Tensor, images: torch.Tensor, channel_axis: int) -> torch.Tensor:
    """Return `table[value, channel]` for each uint8 value, in the memory order of `images`."""
    result = torch.empty_like(images, dtype=table.dtype)
    strides = result.stride()
    order = sorted(range(result.ndim), key=lambda axis: (axis > 0, -strides[axis]))
    channels = table.shape[1]
    offsets = torch.arange(channels, dtype=torch.int32, device=images.device)
    offsets = offsets.view([channels if axis == channel_axis else 1 for axis in order])
    rows = max(_MAX_INDICES // max(images[:1].numel(), 1), 1)
    for part, out in zip(images.split(rows), result.split(rows), strict=True):
        indices = offsets.add(part.permute(order), alpha=channels).flatten()
        torch.index_select(table.flatten(), 0, indices, out=out.permute(order).view(-1))
        del indices  # So that the next part reuses their memory.
    return result


@dataclass(frozen=True)
class LookUp(Task):
    """FFCV's `NormalizeImage`, whose own version needs cupy on a device."""

    table: torch.Tensor
    channel_axis: int
    site: str = ""

    def run(self, batch: InFlightBatch, value: torch.Tensor) -> torch.Tensor:
        if value.dtype != torch.uint8 or value.shape[self.channel_axis :][:1] != (3,):
            error = TypeError(f"it takes uint8 RGB images, not {value.dtype} of {value.shape[1:]}")
            raise make_step_error(self.site, error, describe_batch(batch))
        return look_up(self.table, value, self.channel_axis)


@dataclass(frozen=True)
class UploadAndLookUp(Task):
    """Converts a program's uint8 result, copies it to a device, and applies its last table there.

    A batch with fallback samples has been through the table already, and is sent as it is.
    """

    conversions: tuple[Arrange, ...]  # For the table's results. The last one copies.
    table: torch.Tensor  # On the device, with a row for each value and a column for each channel.

    @cached_property
    def byte_conversions(self) -> tuple[Arrange, ...]:
        return tuple(
            replace(task, before=to_bytes(task.before), after=to_bytes(task.after), casts=False)
            for task in self.conversions
        )

    def run(self, batch: InFlightBatch, value: Any) -> torch.Tensor:
        is_bytes = find_kind(value) is not None and name_dtype(value.dtype) == "uint8"
        for task in self.byte_conversions if is_bytes else self.conversions:
            value = task.run(batch, value)
        channel_axis = 1 if self.conversions[-1].after.layout == "chw" else 3
        return look_up(self.table, value, channel_axis) if is_bytes else value


def to_bytes(spec: SampleSpec) -> SampleSpec:
    """Return the spec of the same images before their table."""
    dtype = torch.uint8 if spec.kind == "tensor" else np.dtype(np.uint8)
    return replace(spec, dtype=dtype, encoding="plain")
