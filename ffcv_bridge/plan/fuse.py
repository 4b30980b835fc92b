"""Groups steps into runs, each of which becomes one program or one chain of calls."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ffcv_bridge.adapters.base import Declined
from ffcv_bridge.codegen.builder import ProgramBuilder
from ffcv_bridge.codegen.flow import Drawn
from ffcv_bridge.plan.graph import EachSample, ReadImages, Ready, Step


@dataclass(eq=False)
class Run:
    """Steps that follow each other with no branch between them, and that make one task."""

    steps: list[Step]
    builder: ProgramBuilder | None = None  # If they are compiled.


def count_uses(steps: Sequence[Step], outputs: Sequence[Step]) -> Counter[Any]:
    return Counter([*(source for step in steps for source in step.sources), *outputs])


def fuse(steps: Sequence[Step], uses: Counter[Any], reasons: dict[Step, str]) -> list[Run]:
    runs: list[Run] = []
    open_runs: dict[Step | None, Run] = {}  # By their last step.
    for step in steps:
        action, entry, source = step.action, step.entry, step.source
        previous = open_runs.get(source) if uses[source] == 1 else None
        if isinstance(action, Ready):
            runs.append(Run([step]))
            if action.reason is not None:
                reasons[step] = action.reason
            continue
        if isinstance(action, ReadImages):
            run = Run([], ProgramBuilder.start_reading(action, entry.site, entry.salt))
        elif compiled := _compile(step, previous):
            run = compiled
        else:
            assert source is not None
            reasons[step] = action.reason or f"its input is a {source.spec}"
            is_python = previous is not None and previous.builder is None
            joins = is_python and getattr(source.action, "draws", ()) == action.draws
            run = previous if previous and joins else Run([])
        if not run.steps:
            runs.append(run)
        run.steps.append(step)
        open_runs[step] = run
    return runs


def is_sure_to_compile(step: Step) -> bool:
    """Whether kernels will do a described step, whatever becomes of the steps before it."""
    return _compile(step, None) is not None


def _compile(step: Step, previous: Run | None) -> Run | None:
    """Add a step to the run of kernels before it or to a new one, if it can be, and return that."""
    action, source, entry = step.action, step.source, step.entry
    assert isinstance(action, EachSample)
    assert source is not None
    if action.descriptions is None:
        return None
    reading: Sequence[Any] = action.descriptions
    for draw in reversed(action.draws):
        reading = [Drawn(draw, reading)]
    runs = [previous]
    if source.spec.fits_kernels:
        runs.append(Run([], ProgramBuilder.start_from(source.entry.site, source.spec)))
    for run in runs:
        if run and run.builder and run.builder.can_add(reading):
            with contextlib.suppress(Declined):  # Inside choices, it may need too many draws.
                run.builder.add(reading, entry.site, entry.salt, action.call)
                return run
    return None


def take_branches(run: Run, later: list[Run], uses: Counter[Any]) -> list[Run]:
    """Take the compiled runs that branch from a compiled one out of `later`, to share its task."""
    last = run.steps[-1]
    branches = [each for each in later if each.builder and each.steps[0].source is last]
    if run.builder is None or uses[last] == 1 or not branches:
        return []
    later[:] = [each for each in later if each not in branches]
    if len(branches) < uses[last]:  # Something else needs the image as it is.
        branches.append(Run([last], ProgramBuilder.start_from(last.entry.site, last.spec)))
    return branches
