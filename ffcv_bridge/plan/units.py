"""Makes the task of each run, with the values that it reads and writes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffcv_bridge.calling.calls import Call, Chain
from ffcv_bridge.calling.conversion import Conversion
from ffcv_bridge.codegen.flow import draw_picks
from ffcv_bridge.ir.samples import find_kind, to_array
from ffcv_bridge.ir.spec import CPU
from ffcv_bridge.kernels.vm.machine import Program
from ffcv_bridge.plan.fuse import Run, count_uses, fuse, take_branches
from ffcv_bridge.plan.graph import EachSample, Place, Ready, Step
from ffcv_bridge.plan.infer.conversions import Context
from ffcv_bridge.runtime.batch import Task
from ffcv_bridge.runtime.resources import Resources
from ffcv_bridge.runtime.tasks.arrange import Arrange, Duplicate, Pick
from ffcv_bridge.runtime.tasks.drawn import RunOnDrawn
from ffcv_bridge.runtime.tasks.joint import Measure, Pluck, Zip
from ffcv_bridge.runtime.tasks.program import RunProgram
from ffcv_bridge.runtime.tasks.python import CallHere, CallInWorkers, SampleWork, SizeEstimate
from ffcv_bridge.trees import list_leaves
from ffcv_bridge.workers.array_refs import count_bytes
from ffcv_bridge.workers.pool import Unsendable

_ONLY_READ = (CallHere, CallInWorkers, Measure, Pick, Pluck, RunProgram, Zip)


@dataclass(frozen=True)
class Unit:
    """A task, with the numbers of the values that it reads and of the one that it writes."""

    task: Task
    place: Place
    reads: tuple[int, ...]
    writes: int


@dataclass(frozen=True)
class Lowered:
    units: list[Unit]  # Each comes after those that it reads from.
    outputs: list[int]
    reasons: dict[Step, str]  # Why a foreign step is not compiled.


def lower(
    steps: Sequence[Step], outputs: Sequence[Step], context: Context, resources: Resources
) -> Lowered:
    """Values are numbered as their steps are, and -1 is a value given from outside."""
    uses = count_uses(steps, outputs)
    numbers = {step: number for number, step in enumerate(steps)}
    spare_numbers = itertools.count(len(steps))
    gathered = {
        step.source
        for step in steps
        if isinstance(getattr(step.action, "task", 0), Arrange | Pluck)
    }
    reasons: dict[Step, str] = {}
    units: list[Unit] = []

    def duplicate(number: int) -> int:
        units.append(Unit(Duplicate(), "stage", (number,), next(spare_numbers)))
        return units[-1].writes

    runs = fuse(steps, uses, reasons)
    while runs:
        run = runs.pop(0)
        if branches := take_branches(run, runs, uses):
            assert run.builder is not None
            ends = [(each.builder, each.steps[-1].spec) for each in branches if each.builder]
            source, both = run.steps[0].source, next(spare_numbers)
            reads: tuple[int, ...] = () if source is None else (numbers.get(source, -1),)
            units.append(Unit(run.builder.finish_branches(ends), "spread", reads, both))
            for number, branch in enumerate(branches):
                units.append(Unit(Pick(number), "stage", (both,), numbers[branch.steps[-1]]))
            continue
        for members, task, place in _make_tasks(run, gathered, reasons, context, resources):
            sources = members[0].sources
            draws = () if run.builder else getattr(members[0].action, "draws", ())
            may_overwrite = draws or not isinstance(task, _ONLY_READ)
            # Drawn samples are put back in place, and what the user's code returns may be its own.
            reads = tuple(
                duplicate(numbers.get(each, -1))
                if (may_overwrite and uses[each] > 1) or (draws and isinstance(each.action, Ready))
                else numbers.get(each, -1)
                for each in sources
            )
            if draws:
                picks = [(Program([draw_picks(d.choice, d.salt)]), d.turn, d.option) for d in draws]
                task = RunOnDrawn(task, picks)
            units.append(Unit(task, place, reads, numbers[members[-1]]))
    results: list[int] = []
    for number in (numbers.get(step, -1) for step in outputs):
        results.append(duplicate(number) if number in results else number)
    return Lowered(units, results, reasons)


def _make_tasks(
    run: Run, gathered: set[Any], reasons: dict[Step, str], context: Context, resources: Resources
) -> Iterator[tuple[list[Step], Task, Place]]:
    steps = run.steps
    if run.builder is not None:
        yield steps, run.builder.finish(steps[-1].spec), "spread"
    elif isinstance(action := steps[0].action, Ready):
        yield steps, action.task, action.place
    elif context.storage is None:
        work = replace(_describe_work(steps, gathered), salts=None)
        yield steps, CallHere(Chain(_list_calls(steps)), work), "stage"
    else:
        yield from _place_calls(steps, gathered, reasons, resources)


def _place_calls(
    steps: list[Step], gathered: set[Any], reasons: dict[Step, str], resources: Resources
) -> Iterator[tuple[list[Step], Task, Place]]:
    """Send the steps to workers. Those that cannot go run on the caller's thread."""
    assert steps[0].source is not None
    calls, work = _list_calls(steps), _describe_work(steps, gathered)
    specs = [steps[0].source.spec, *(step.spec for step in steps)]
    device = next((spec.device for spec in specs if spec.device != CPU), CPU)
    if device == CPU:
        try:
            chain = resources.workers.send(calls, resources.owner)
        except Unsendable as unsendable:
            if len(steps) > 1:
                for half in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
                    yield from _place_calls(half, gathered, reasons, resources)
                return
            reasons[steps[0]] += f"; it runs in the main process, as {unsendable}"
        else:
            yield steps, CallInWorkers(resources.workers, chain, work), "spread"
            return
    yield steps, CallHere(Chain(calls, device), work), "caller"


def _list_calls(steps: list[Step]) -> list[Call]:
    actions = [step.action for step in steps if isinstance(step.action, EachSample)]
    return [
        replace(action.call, conversion=Conversion())
        if number and action.takes_as_is
        else action.call
        for number, action in enumerate(actions)
    ]


def _describe_work(steps: list[Step], gathered: set[Any]) -> SampleWork:
    last = steps[-1]
    # Images inside a tuple would come out of memory as arrays, which only a batch may hold.
    estimate = _guess_room(steps) if last.spec.kind or last in gathered else SizeEstimate()
    sites, salts = [step.entry.site for step in steps], [step.entry.salt for step in steps]
    interleave = last.spec.layout == "chw" and last.spec.output.wants_interleaved
    return SampleWork(sites, [str(step.given) for step in steps], salts, estimate, interleave)


def _guess_room(steps: list[Step]) -> SizeEstimate:
    """Results either have one size, or grow with their inputs."""
    assert steps[0].source is not None
    inputs, results, spec = list(steps[0].source.probe), steps[-1].probe, steps[-1].spec
    sizes = [count_bytes(result) for result in results]
    slack, alignment = (4096, 64) if spec.kind is None else (0, spec.dtype.itemsize)
    before, after = list(map(_count_pixels, inputs)), list(map(_count_pixels, results))
    if before != after and all(each == after[0] for each in after):
        return SizeEstimate(max(sizes) + slack, 0, alignment)
    growth = max(size / max(count_bytes(each), 1) for each, size in zip(inputs, sizes, strict=True))
    return SizeEstimate(slack, growth, alignment)


def _count_pixels(sample: Any) -> list[int]:
    """The lengths of the two longest axes, which are an image's height and width."""
    first = next(filter(find_kind, list_leaves(sample)), np.zeros(()))
    return sorted((to_array(first) if find_kind(first) == "pil" else first).shape)[-2:]
