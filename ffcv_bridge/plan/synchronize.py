"""The last pass: cuts the tasks of all fields into stages.

A task is handed only the values that it reads. All others, tensors above all, wait outside, so
compiled code never sees what it could not type.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.plan.units import Unit
from ffcv_bridge.runtime.batch import Task


@dataclass(frozen=True)
class Placed:
    task: Task
    reads: tuple[int, ...]
    writes: int
    frees: tuple[int, ...]  # The values that nothing needs after this task.


@dataclass(frozen=True)
class Stage:
    """Tasks that one thread does or starts, in order, once all earlier stages have finished."""

    tasks: tuple[Placed, ...]
    on_caller: bool
    reads_file: bool


@dataclass(frozen=True)
class Schedule:
    stages: tuple[Stage, ...]
    outputs: tuple[Any, ...]  # Shaped like a batch, with the number of each value.
    fields: tuple[StoredField, ...]
    devices: frozenset[torch.device]


def synchronize(units: Sequence[Unit], outputs: Sequence[int]) -> tuple[Stage, ...]:
    # Decoders get the first stage to themselves: the file's pages may be recycled after it, and
    # only then is it known which samples are damaged.
    groups = [[unit for unit in units if not unit.reads]]
    waiting = [unit for unit in units if unit.reads]
    while waiting:
        known = {unit.writes for group in groups for unit in group}
        groups.append(_take_ready(waiting, known, False) or _take_ready(waiting, known, True))
        waiting = [unit for unit in waiting if not any(unit is each for each in groups[-1])]

    last_reader = {value: unit for group in groups for unit in group for value in unit.reads}

    def place(unit: Unit) -> Placed:
        frees = [each for each in unit.reads if last_reader[each] is unit and each not in outputs]
        return Placed(unit.task, unit.reads, unit.writes, tuple(frees))

    return tuple(
        Stage(tuple(map(place, group)), any(unit.place == "caller" for unit in group), number == 0)
        for number, group in enumerate(groups)
    )


def _take_ready(waiting: Sequence[Unit], known: set[int], on_caller: bool) -> list[Unit]:
    """Return all that one thread can do or start now, without waiting for another."""
    ready, known = [], set(known)
    for unit in waiting:
        if (unit.place == "caller") == on_caller and known.issuperset(unit.reads):
            ready.append(unit)
            if unit.place != "spread":
                known.add(unit.writes)
    return ready
