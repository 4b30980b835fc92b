"""Moves a program's last look-up table past `ToDevice`. This is part of the fuse pass.

The program then stores uint8, and the copy to the device is a quarter of the size of float32s.
"""

from dataclasses import replace

import torch

from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.loading.plan.actions import Action, Compiled
from ffcv_bridge.loading.plan.graph import Graph, Step
from ffcv_bridge.loading.runtime.tasks.arrange import Arrange, GetItem
from ffcv_bridge.loading.runtime.tasks.lookup import UploadAndLookUp, to_bytes


def move_tables(graph: Graph) -> Graph:
    uploads: dict[Step, Step] = {}  # The replacement of each step that copies to a device.
    results: dict[Step, set[int]] = {}  # For each program, the results that stay uint8.
    for step in graph.steps:
        if (found := _find_table(step)) and (conversions := _list_conversions(graph, step)):
            program, number, table = found
            if upload := _merge_upload(conversions, table):
                uploads[conversions[-1]] = upload
                results.setdefault(program, set()).add(number)

    replaced: dict[Step, Step] = {}

    def rule(step: Step, inputs: tuple[Step, ...]) -> Step:
        new = step.with_inputs(inputs)
        if step in uploads:
            new = uploads[step].with_inputs((replaced[uploads[step].source],))
        elif step in results:
            action = replace(step.get_action(Compiled), byte_results=frozenset(results[step]))
            spec = step.spec if action.branches else to_bytes(step.spec)
            new = replace(new, action=action, spec=spec)
        return replaced.setdefault(step, new)

    return graph.rewrite(rule)


def _find_table(step: Step) -> tuple[Step, int, torch.Tensor] | None:
    """If a table makes the step's value, return its program, the result's number, and the table."""
    program = step
    number = 0
    if isinstance(step.action, GetItem):
        program = step.source
        number = step.action.number
    action = program.action
    if not isinstance(action, Compiled) or bool(action.branches) == (program is step):
        return None
    builder = (action.branches[number][0] if action.branches else action).builder
    if builder.image.table is None or builder.paints:
        return None
    return program, number, builder.image.table.values[0].detach()


def _list_conversions(graph: Graph, step: Step) -> list[Step]:
    """Return the steps that take the value to a device, if nothing else reads it on the way."""
    conversions: list[Step] = []
    while not (conversions and _leaves_host(step)):
        user, *others = graph.users[step]
        if others or user is None or not _keeps_images(user.action):
            return []
        conversions.append(step := user)
    return conversions


def _leaves_host(step: Step) -> bool:
    return step.spec.device != CPU


def _keeps_images(task: Action | None) -> bool:
    """Whether it only rearranges a batch of images, or casts it as torch does."""
    if not isinstance(task, Arrange) or task.collates != "always" or task.after.output.is_ragged:
        return False
    before = task.before
    after = task.after
    are_images = all(spec.layout and len(spec.shape) == 3 for spec in (before, after))
    return are_images and (after.kind == "tensor" or not task.casts)


def _merge_upload(conversions: list[Step], table: torch.Tensor) -> Step | None:
    """Return one step for the conversions and the table, unless that would gain nothing."""
    tasks = tuple(step.get_action(Arrange) for step in conversions)
    spec = conversions[0].source.spec
    for task in tasks:
        if (task.before.layout, task.before.shape) != (spec.layout, spec.shape):
            return None  # `ToTorchImage` takes any axes for HWC, so the channels would be lost.
        if task.before.encoding == "float16_bits" and task.after.encoding != "float16_bits":
            table = table.view(torch.float16)
        spec = task.after
        table = table.to(spec.dtype) if task.casts else table
    if table.dtype != spec.dtype or table.itemsize == 1 or not table.dtype.is_signed:
        return None
    upload = UploadAndLookUp(tasks, table.contiguous().to(spec.device))
    rows = [row for step in conversions for row in step.rows]
    rows[-1:] = [replace(row, given=str(to_bytes(tasks[-1].before))) for row in rows[-1:]]
    return replace(conversions[-1], inputs=conversions[0].inputs, action=upload, rows=tuple(rows))
