"""The plan as users see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ffcv_bridge.ir.spec import CPU
from ffcv_bridge.plan.entries import Entry
from ffcv_bridge.plan.graph import Step
from ffcv_bridge.tables import format_table


@dataclass(frozen=True)
class PlannedStep:
    field: str
    name: str
    runs: Literal["compiled", "ffcv", "python", "device"]
    input: str  # The form in which the step gets its samples.
    reason: str | None  # Why a "python" step is not compiled.
    view: tuple[int, ...] = ()  # Its number in each `Views` that it is in or after.


@dataclass(frozen=True, repr=False)
class Plan:
    """What `Loader.explain()` returns. It prints as a table."""

    steps: tuple[PlannedStep, ...]

    def __repr__(self) -> str:
        rows = [(name_field(it), it.name, it.runs, it.input, it.reason or "") for it in self.steps]
        return format_table(("field", "step", "runs", "input", "reason"), rows)


def name_field(step: PlannedStep) -> str:
    return step.field + "".join(f"[{number}]" for number in step.view)


def explain(steps: Sequence[Step], reasons: Mapping[Step, str]) -> Plan:
    # A choice that draws several times has a step for each member and turn, but lists them once.
    shown = [each for each in steps if each.given and not any(d.turn for d in each.entry.draws)]
    rows = [
        _explain_step(step, entry, str(given), reasons)
        for step in shown
        for entry, given in [(step.entry, step.given), *step.partners]
    ]
    fields = [row.field for row in rows]
    return Plan(tuple(sorted(rows, key=lambda row: fields.index(row.field))))


def _explain_step(step: Step, entry: Entry, given: str, reasons: Mapping[Step, str]) -> PlannedStep:
    reason = None
    runs: Any = "ffcv" if entry.is_operation else "compiled"
    if step in reasons and not entry.is_operation:
        runs, reason = ("python", reasons[step]) if step.spec.device == CPU else ("device", None)
    if reason and entry.draws:
        chooser = entry.draws[0].chooser
        where = "" if chooser == entry.name else f" in {chooser}"
        reason += f"; it gets only the samples that draw it{where}"
    return PlannedStep(entry.field, entry.name, runs, given, reason, entry.view)
