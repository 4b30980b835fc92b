"""The last pass: makes a task of each step, and groups the tasks of all fields into stages.

FFCV passes the values of all fields through each compiled stage, where Numba fails on a
`torch.Tensor`. Here a task gets only the values that it reads, so Numba never sees the others.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ffcv_bridge.compiler.codegen.builder import ProgramBuilder
from ffcv_bridge.compiler.codegen.executable import ResultLayout
from ffcv_bridge.compiler.codegen.picks import make_picks
from ffcv_bridge.compiler.ir.spec import SampleSpec
from ffcv_bridge.compiler.kernels.lowering import PixelFormat
from ffcv_bridge.lazy.fallback import Fallback
from ffcv_bridge.loading.plan.actions import (
    CallChain,
    CallEach,
    Compiled,
    CompiledTogether,
    find_shared_picks,
    list_chained,
)
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.plan.placing import pickle_fallback, place_calls
from ffcv_bridge.loading.runtime.tasks.arrange import Duplicate, GetItem
from ffcv_bridge.loading.runtime.tasks.base import Placement
from ffcv_bridge.loading.runtime.tasks.decoders import ReadFiles
from ffcv_bridge.loading.runtime.tasks.fallbacks import RunOrFallBack
from ffcv_bridge.loading.runtime.tasks.joint import MatchSizes, Zip
from ffcv_bridge.loading.runtime.tasks.jpegs import ReadJpegs
from ffcv_bridge.loading.runtime.tasks.picked import RunIfPicked
from ffcv_bridge.loading.runtime.tasks.program import RunProgram, StoredImages
from ffcv_bridge.utils.trees import map_leaves


def synchronize(graph: Graph, context: Context) -> Graph:
    graph = _make_tasks(graph, context)
    stages = _assign_stages(graph.steps)
    # Probes are dropped here, as they would keep images alive for the whole epoch.
    return graph.rewrite(
        lambda step, inputs: Step(
            step.entry, inputs, step.action, step.spec, step.rows, stage=stages[step]
        )
    )


def _make_tasks(graph: Graph, context: Context) -> Graph:
    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        if isinstance(step.action, CallEach | CallChain):
            return _make_calls(graph, context, step, inputs[0])
        if isinstance(step.action, ReadFiles) and all(map(_takes_arrays, graph.users[step])):
            return _skip_pil_images(step)
        if images := _find_traced_jpegs(graph, step):
            return replace(step, action=ReadJpegs(images.field, _make_program(step)))
        if _can_decode_files(graph, step):
            return _decode_files_in_program(step, inputs[0])
        if isinstance(step.action, CompiledTogether):
            return replace(step, inputs=inputs, action=_make_programs(step.action))
        task = _make_task(step) if isinstance(step.action, Compiled) else step.task
        inputs = tuple(
            _duplicate(new) if task.may_overwrite and len(graph.users[old]) > 1 else new
            for old, new in zip(step.inputs, inputs, strict=True)
        )
        return replace(step, inputs=inputs, action=task)

    seen: set[Step] = set()

    def give_own_copy(output: Step) -> Step:
        output = _duplicate(output) if output in seen else output
        seen.add(output)
        return output

    return Graph(map_leaves(give_own_copy, graph.rewrite(rule).outputs))


def _duplicate(step: Step) -> Step:
    return Step(step.entry, (step,), Duplicate(), step.spec)


def _make_program(step: Step) -> RunProgram:
    def choose_layout(spec: SampleSpec) -> ResultLayout:
        if spec.kind != "tensor":
            return "array"
        return "channels_last" if spec.output.wants_interleaved else "tensor"

    def find_builder(number: int, result: Compiled) -> ProgramBuilder:
        return result.builder.drop_table() if number in action.byte_results else result.builder

    action = step.get_action(Compiled)
    if action.branches:
        ends = enumerate(action.branches)
        branches = [(find_builder(n, end), choose_layout(spec)) for n, (end, spec) in ends]
        executable = action.builder.finish_branches(branches)
    else:
        executable = find_builder(0, action).finish(choose_layout(step.spec))
    return RunProgram(action.source, executable)


def _make_task(step: Step) -> RunProgram | RunOrFallBack:
    action = step.get_action(Compiled)
    program = _make_program(step)
    if not (fallbacks := _make_fallbacks(action)):
        return program
    if not action.byte_results:
        return RunOrFallBack((program,), fallbacks)
    complete = _make_program(replace(step, action=replace(action, byte_results=frozenset())))
    return RunOrFallBack((complete,), fallbacks, (program,))


def _make_programs(action: CompiledTogether) -> RunOrFallBack:
    pickled = pickle_fallback([action.replaced])
    programs = tuple(map(_make_program, action.programs))
    return RunOrFallBack(programs, [Fallback(pickled)] if pickled else [])


def _make_fallbacks(action: Compiled) -> list[Fallback]:
    """Return one for each result of the program, or none."""
    fallbacks = []
    for ending in [branch.replaced for branch, _ in action.branches] or [()]:
        steps = None if action.replaced is None or ending is None else action.replaced + ending
        if (pickled := pickle_fallback(steps)) is None:
            return []
        fallbacks.append(Fallback(pickled))
    return fallbacks


def _takes_arrays(user: Step | None) -> bool:
    action = user and user.action
    return isinstance(action, Compiled) or (isinstance(action, MatchSizes) and action.holds_masks)


def _skip_pil_images(step: Step) -> Step:
    """Have a `Decode` give palette masks and the like as arrays. PIL images need the GIL."""
    reader = step.get_action(ReadFiles)
    pngs = reader.pngs and replace(reader.pngs, array_mode=step.spec.pil_mode)
    return replace(step, action=replace(reader, pngs=pngs))


def _can_decode_files(graph: Graph, step: Step) -> bool:
    """Whether `step` is a program, and the only user of the RGB images that a `Decode` reads."""
    if not (isinstance(step.action, Compiled) and step.inputs):
        return False
    reader = step.source.action
    if not (isinstance(reader, ReadFiles) and reader.jpeg_channels):
        return False
    if not (reader.field.index or reader.field.holds_jpegs):
        return False
    return step.action.builder.source == PixelFormat(3) and len(graph.users[step.source]) == 1


def _decode_files_in_program(step: Step, source: Step) -> Step:
    """Leave sound JPEGs to the program, which decodes only the part that it needs."""
    action = step.get_action(Compiled)
    builder = ProgramBuilder.start_decoding()
    for part in action.builder.parts:
        builder = builder.add(part.reading, part.site, part.salt)
    task = _make_task(replace(step, action=replace(action, builder=builder)))
    reader = replace(source.get_action(ReadFiles), defers_decoding=True)
    return replace(step, inputs=(replace(source, action=reader),), action=task)


def _make_calls(graph: Graph, context: Context, step: Step, last: Step) -> Step:
    """Append the steps that make the calls after `last`, and return the final one."""
    steps = list_chained(step)
    users = [user.action if user else None for user in graph.users[step]]
    picks = make_picks(find_shared_picks(steps))
    # Picked samples are written back in place, so copy a batch that the user's code may still own.
    source = step.source.source if isinstance(step.source.action, GetItem) else step.source
    is_ours = isinstance(source.action, Compiled | CompiledTogether | CallEach | CallChain)
    if picks and (len(graph.users[step.source]) > 1 or not is_ours):
        last = _duplicate(last)
    for part, task in place_calls(steps, users, context):
        rows = tuple(row for member in part for row in member.rows)
        action = RunIfPicked(task, picks) if picks else task
        last = replace(part[-1], inputs=(last,), action=action, rows=rows)
    return last


def _find_traced_jpegs(graph: Graph, step: Step) -> StoredImages | None:
    """Return the JPEGs that `step` only decodes, whole, for a traced call that gets them all."""
    action = step.action
    if not (isinstance(action, Compiled) and isinstance(action.source, StoredImages)):
        return None
    if action.reading or action.branches or action.builder.image.uses_fast_dct:
        return None
    user, *others = graph.users[step]
    if user and isinstance(user.action, Zip):
        user, *others = *graph.users[user], *others
    if others or user is None or not isinstance(user.action, CallChain):
        return None
    first = user.action.steps[0]
    is_traced = isinstance(first.action, CallEach) and first.action.is_traced
    gets_all = is_traced and not first.entry.picks
    return action.source if gets_all and action.source.field.holds_jpegs else None


def _assign_stages(steps: Sequence[Step]) -> dict[Step, int]:
    # The first stage holds only decoders: the file's pages may be reused after it, and only then is
    # it known which samples are damaged.
    stages = {step: 0 for step in steps if not step.inputs}
    for number in itertools.count(1):
        if not (waiting := [step for step in steps if step not in stages]):
            break
        ready = _list_ready(waiting, stages, False) or _list_ready(waiting, stages, True)
        stages |= dict.fromkeys(ready, number)
    return stages


def _list_ready(waiting: Sequence[Step], done: Iterable[Step], is_on_caller: bool) -> list[Step]:
    """Return the steps that one thread can run or start now, without waiting for another."""
    ready = []
    known = set(done)
    for step in waiting:
        placement = step.task.placement
        if (placement is Placement.CALLER) == is_on_caller and known.issuperset(step.inputs):
            ready.append(step)
            if placement is not Placement.POOL:
                known.add(step)
    return ready
