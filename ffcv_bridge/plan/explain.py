"""The plan as users see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ffcv_bridge.plan.forms import CPU
from ffcv_bridge.plan.steps import Step


@dataclass(frozen=True)
class PlannedStep:
    field: str
    name: str
    runs: Literal["compiled", "ffcv", "python", "device"]
    input: str  # The form in which the step gets its samples.
    reason: str | None  # Why a "python" step is not compiled.


@dataclass(frozen=True, repr=False)
class Plan:
    """What `Loader.explain()` returns. It prints as a table."""

    steps: tuple[PlannedStep, ...]

    def __repr__(self) -> str:
        rows = [("field", "step", "runs", "input", "reason")]
        rows += [(s.field, s.name, s.runs, s.input, s.reason or "") for s in self.steps]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(
            1, ("-" * widths[0], "-" * widths[1], "-" * widths[2], "-" * widths[3], "------")
        )
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(steps: Sequence[Step], reasons: Mapping[Step, str]) -> Plan:
    return Plan(tuple(_explain_step(step, reasons) for step in steps if step.given is not None))


def _explain_step(step: Step, reasons: Mapping[Step, str]) -> PlannedStep:
    node, given = step.node, str(step.given)
    if node.is_operation:
        return PlannedStep(node.field, node.name, "ffcv", given, None)
    if step not in reasons:
        return PlannedStep(node.field, node.name, "compiled", given, None)
    if step.form.device != CPU:
        return PlannedStep(node.field, node.name, "device", given, None)
    return PlannedStep(node.field, node.name, "python", given, reasons[step])
