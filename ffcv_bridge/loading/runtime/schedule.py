"""A plan as the runtime sees it: steps whose actions are tasks, grouped into stages."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.loading.runtime.tasks.base import Placement, Task
from ffcv_bridge.loading.workers.buffers import allocating_for_upload
from ffcv_bridge.utils.caching import cached_property


class ScheduledStep(Protocol):
    @property
    def task(self) -> Task: ...

    @property
    def inputs(self) -> Sequence["ScheduledStep"]: ...


@dataclass(frozen=True)
class Stage:
    """Steps that one thread runs or starts, in order, once all earlier stages have finished."""

    steps: Sequence[ScheduledStep]
    # For each step, the values that can be freed once it has run.
    frees: Mapping[ScheduledStep, Sequence[ScheduledStep]] = dataclasses.field(default_factory=dict)
    uploaded: Container[ScheduledStep] = ()  # Steps whose results go only to a device.

    @cached_property
    def is_on_caller(self) -> bool:
        return any(step.task.placement is Placement.CALLER for step in self.steps)

    def run(self, batch: object, values: Any) -> None:
        """Put each step's value in `values`. A task gets only the values that it reads."""
        for step in self.steps:
            with allocating_for_upload() if step in self.uploaded else nullcontext():
                values[step] = step.task.run(batch, *[values[source] for source in step.inputs])
            for finished in self.frees.get(step, ()):
                del values[finished]


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Stage, ...]  # Only the first reads the file.
    outputs: tuple[Any, ...]  # Shaped like a batch, with the step that makes each value.
    fields: tuple[StoredField, ...]
    devices: frozenset[torch.device]
