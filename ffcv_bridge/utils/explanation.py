"""The table that `explain()` returns."""

from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.utils.tables import format_table


@dataclass(frozen=True)
class PlannedStep:
    field: str
    name: str
    runs: Literal["compiled", "ffcv", "python", "device"]
    input: str  # The input type of the step's samples.
    reason: str | None  # Why a "python" step is not compiled.
    view: tuple[int, ...] = ()  # Its number in each `Views` that it is in or after.
    inside: str | None = None  # The name of the user's own code that holds this transform.


@dataclass(frozen=True, repr=False)
class Plan:
    """What `explain()` returns. It prints as a table."""

    steps: tuple[PlannedStep, ...]
    notes: tuple[str, ...] = ()  # Facts and advice that concern no single step.

    def __repr__(self) -> str:
        rows = [
            (name_field(step), name_step(step), step.runs, step.input, step.reason or "")
            for step in self.steps
        ]
        table = format_table(("field", "step", "runs", "input", "reason"), rows)
        return "\n\n".join([table, *self.notes])


def name_field(step: PlannedStep) -> str:
    return step.field + "".join(f"[{number}]" for number in step.view)


def name_step(step: PlannedStep) -> str:
    return f"  {step.name}" if step.inside else step.name
