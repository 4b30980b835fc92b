"""What inference makes of the nodes: steps between numbered values of known form."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from ffcv_bridge.calling.calls import Call
from ffcv_bridge.dataset.storage import StoredField
from ffcv_bridge.ir.descriptions import Description
from ffcv_bridge.ir.spec import SampleSpec
from ffcv_bridge.plan.entries import Draw, Entry
from ffcv_bridge.runtime.batch import Task

# Where a task runs: on its stage's thread, spread over threads or workers, or on the caller's.
Place = Literal["stage", "spread", "caller"]


@dataclass(frozen=True)
class Ready:
    """Work on whole batches, which needs no lowering. `reason` is for a foreign transform."""

    task: Task
    place: Place = "stage"
    reason: str | None = None


@dataclass(frozen=True)
class ReadImages:
    stored: StoredField
    fast: bool = False  # FFCV's inexact DCT.
    descriptions: tuple[Description, ...] = ()


@dataclass(frozen=True)
class EachSample:
    """A foreign transform on single samples: compiled if it is described, else called."""

    call: Call
    takes_as_is: bool  # Whether its conversion only restores what the step before returned.
    descriptions: tuple[Description, ...] | None
    reason: str | None  # Why it is not described.
    draws: tuple[Draw, ...] = ()  # What a sample must draw to go through it.


@dataclass(eq=False)
class Step:
    """One action, and thereby the value that it makes."""

    entry: Entry
    source: "Step | None"
    action: Ready | ReadImages | EachSample
    spec: SampleSpec  # Of its result.
    make_probe: Callable[[], Any] = field(repr=False)
    given: str | None = None  # What it is handed, for `explain()`. None for steps of our own.
    others: tuple["Step", ...] = ()  # More sources, for a step that joins fields,
    partners: tuple[tuple[Entry, str], ...] = ()  # and their nodes, with what they hand over.
    _trial: list[Any] = field(default_factory=list, repr=False)

    @property
    def sources(self) -> tuple["Step", ...]:
        return () if self.source is None else (self.source, *self.others)

    @property
    def probe(self) -> Any:
        """Its result for the trial samples. Made only on demand, as that may compile or call."""
        if not self._trial:
            self._trial.append(self.make_probe())
        return self._trial[0]
