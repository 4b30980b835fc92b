"""The immutable graph that every pass takes and returns.

A graph stores only its outputs, as each step refers to its inputs. A pass makes new steps, and
those that the new outputs do not reach are dropped, so a rejected alternative needs no undoing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch

from ffcv_bridge.beton.reading.storage import StoredField
from ffcv_bridge.compiler.ir.spec import CPU, SampleSpec
from ffcv_bridge.lazy.log import InnerRow
from ffcv_bridge.loading.plan.entries import Entry
from ffcv_bridge.loading.runtime.tasks.base import Task
from ffcv_bridge.utils.caching import cached_property
from ffcv_bridge.utils.trees import list_leaves, map_leaves

if TYPE_CHECKING:
    from ffcv_bridge.loading.plan.actions import Action

SomeAction = TypeVar("SomeAction", bound="Action")


@dataclass(frozen=True)
class Row:
    """What `explain()` says about one entry. A fused step has several, and a conversion none."""

    entry: Entry
    given: str  # Its input type.
    reason: str | None = None  # Why it is not compiled.
    device: torch.device = CPU
    inner: InnerRow | None = None  # Set if it is about a transform inside the entry's own code.


def _refuse_probe() -> NoReturn:
    raise AssertionError("steps have probes only from infer to synchronize")


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """A node of the graph: an action, applied to the values of the input steps."""

    entry: Entry
    inputs: tuple["Step", ...] = ()
    action: "Action | None" = None  # Set by infer. After synchronize, it is a task.
    spec: SampleSpec = field(
        default_factory=SampleSpec
    )  # Describes the step's value. Set by infer.
    rows: tuple[Row, ...] = ()
    make_probe: Callable[[], object] = _refuse_probe
    stage: int | None = None  # Set by synchronize.

    @property
    def source(self) -> "Step":
        return self.inputs[0]

    @property
    def probe(self) -> Any:
        """The step's value for the probe samples. It is lazy, as it may compile or call code."""
        return self.make_probe()

    @property
    def task(self) -> Task:
        return self.get_action(Task)

    def get_action(self, expected: type[SomeAction]) -> SomeAction:
        """Return the action, which the caller knows to be of this class."""
        assert isinstance(self.action, expected), f"{self.action} is no {expected.__name__}"
        return self.action

    def with_inputs(self, inputs: tuple["Step", ...]) -> "Step":
        return self if inputs == self.inputs else replace(self, inputs=inputs)

    def with_reason(self, reason: str) -> "Step":
        rows = (row if row.inner else replace(row, reason=reason) for row in self.rows)
        return replace(self, rows=tuple(rows))


def make_step(
    entry: Entry,
    inputs: Sequence[Step],
    action: "Action",
    spec: SampleSpec,
    make_probe: Callable[[], object],
    given: str | None = None,
    reason: str | None = None,
) -> Step:
    """Return an inferred step. Without `given` it is internal, and `explain()` omits it."""
    rows = () if given is None else (Row(entry, given, reason, spec.device),)
    return Step(entry, tuple(inputs), action, spec, rows, cache(make_probe))


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    outputs: tuple[Any, ...]  # Shaped like a batch: for each field, a step or a tuple of steps.

    @cached_property
    def steps(self) -> list[Step]:
        """All steps, in topological order."""
        ordered: dict[Step, None] = {}
        stack = list_leaves(self.outputs)[::-1]
        while stack:
            if waiting := [source for source in stack[-1].inputs if source not in ordered]:
                stack += reversed(waiting)
            else:
                ordered[stack.pop()] = None
        return list(ordered)

    @cached_property
    def users(self) -> dict[Step, list[Step | None]]:
        """The steps that read each step's value, plus a None for each use as an output."""
        users: dict[Step, list[Step | None]] = {step: [] for step in self.steps}
        for step in self.steps:
            for source in step.inputs:
                users[source].append(step)
        for output in list_leaves(self.outputs):
            users[output].append(None)
        return users

    @property
    def fields(self) -> tuple[StoredField, ...]:
        """The stored fields that the graph reads from the dataset."""
        return tuple(filter(None, dict.fromkeys(step.entry.stored for step in self.steps)))

    def rewrite(self, rule: Callable[[Step, tuple[Step, ...]], Step]) -> "Graph":
        """Replace each step with `rule(step, the replacements of its inputs)`."""
        new: dict[Step, Step] = {}
        for step in self.steps:
            new[step] = rule(step, tuple(new[source] for source in step.inputs))
        return Graph(map_leaves(new.__getitem__, self.outputs))

    def substitute(self, replacements: Mapping[Step, Step]) -> "Graph":
        """Replace these steps. The replacements keep their own inputs."""
        return self.rewrite(lambda step, inputs: replacements.get(step) or step.with_inputs(inputs))

    def __repr__(self) -> str:
        names = {step: f"%{number}" for number, step in enumerate(self.steps)}
        lines = [_format_step(step, names) for step in self.steps]
        outputs = ", ".join(names[step] for step in list_leaves(self.outputs))
        return "\n".join([*lines, f"return {outputs}"])


def _format_step(step: Step, names: Mapping[Step, str]) -> str:
    inputs = "".join(f" {names[source]}" for source in step.inputs)
    if step.action is None:
        return f"{names[step]} = {step.entry.name}{inputs or f' {step.entry.field!r}'}"
    action, *details = str(step.action).splitlines()
    stage = "" if step.stage is None else f", stage {step.stage}"
    entries = ", ".join(dict.fromkeys(row.entry.name for row in step.rows))
    line = f"{names[step]} = {action}{inputs} -> {step.spec}{stage}{entries and f'  # {entries}'}"
    return "\n".join([line, *(f"       {detail}" for detail in details)])
