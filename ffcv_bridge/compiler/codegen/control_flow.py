"""Lowers choices, conditions and AugMix's chains to draws and jumps, and `Let` to assignments."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ffcv_bridge.compiler.codegen.dispatch import Scope, lower, lower_reading
from ffcv_bridge.compiler.codegen.image_state import Code, ImageState
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour import mixture
from ffcv_bridge.compiler.kernels.lowering import lowers
from ffcv_bridge.compiler.kernels.vm import control
from ffcv_bridge.compiler.kernels.vm.expressions import set_parameters
from ffcv_bridge.compiler.kernels.vm.frame import MAX_PICKS, MAX_VALUES
from ffcv_bridge.compiler.kernels.vm.jit import Instruction

_MAX_OPTIONS = 256
_MAX_OPS = 64  # In all of AugMix's chains. Each adds the code of every option to the program.


@lowers(d.Choice, is_lazy=True)
def _lower_choice(choice: d.Choice, image: ImageState, scope: Scope) -> Code:
    return _lower_turns(choice, scope.salt, [choice.options] * choice.count, image, scope)


@lowers(d.IfPicked, is_lazy=True)
def _lower_if_picked(branch: d.IfPicked, image: ImageState, scope: Scope) -> Code:
    pick = branch.pick
    options: list[d.Reading] = [()] * len(pick.choice.weights)
    options[pick.option] = branch.reading
    return _lower_turns(pick.choice, pick.salt, [*[()] * pick.turn, options], image, scope)


@lowers(d.When, is_lazy=True)
def _lower_when(when: d.When, image: ImageState, scope: Scope) -> Code:
    instructions, starts, image = _lower_branches(when.branches, image, scope)
    jump = control.jump_by_value(if_true=starts[0], if_false=starts[1])
    return [set_parameters(scope.salt, when.parameters), jump, *instructions], image


def draw_picks(choice: d.Choice, salt: int, first_pick: int = 0) -> Instruction:
    if first_pick + choice.count > MAX_PICKS or len(choice.weights) > _MAX_OPTIONS:
        raise d.Declined(f"it makes over {MAX_PICKS} draws, or has over {_MAX_OPTIONS} options")
    return control.draw_picks(
        salt=salt,
        weights=np.array(choice.weights, np.float64),
        options=len(choice.weights),
        count=choice.count,
        replace=choice.replace,
        sort=choice.sort,
        first_pick=first_pick,
    )


def _lower_turns(
    choice: d.Choice,
    salt: int,
    turns: Sequence[Sequence[d.Reading]],
    image: ImageState,
    scope: Scope,
) -> Code:
    """Lower a choice that draws with `salt`. `turns` holds the options for each of its draws."""
    if len(turns) == 1 and len(turns[0]) == 1:
        return lower_reading(turns[0][0], image, scope)
    instructions = [draw_picks(choice, salt, scope.first_pick)]
    inner = replace(scope, first_pick=scope.first_pick + choice.count)
    for turn, options in enumerate(turns):
        if options:
            more, starts, image = _lower_branches(options, image, inner.enter(turn))
            index = scope.first_pick + turn
            skips = np.array(starts, np.int64)
            instructions += [control.jump_by_pick(pick_index=index, skips=skips), *more]
    return instructions, image


def _lower_branches(
    branches: Sequence[d.Reading], image: ImageState, scope: Scope
) -> tuple[list[Instruction], list[int], ImageState]:
    """Return the branches' code, where each of them starts, and the state after any of them."""
    codes = _align(
        [lower_reading(branch, image, scope.enter(n)) for n, branch in enumerate(branches)]
    )
    # Each non-empty branch is followed by a jump to the end.
    edges = [0, *itertools.accumulate(len(code) + bool(code) for code, _ in codes)]
    instructions: list[Instruction] = []
    for (code, _), edge in zip(codes, edges[1:], strict=True):
        if code:
            rest = edges[-1] - edge
            instructions += [*code, control.jump_by_value(if_true=rest, if_false=rest)]
    starts = [edge if code else edges[-1] for (code, _), edge in zip(codes, edges, strict=False)]
    ends = [end for _, end in codes]
    size = ends[0].size if len({end.size for end in ends}) == 1 else None
    is_rendered = all(end.is_rendered for end in ends)
    return instructions, starts, replace(ends[0], is_rendered=is_rendered, size=size)


def _align(codes: list[Code]) -> list[Code]:
    """Make all branches end in the same state, doing as little deferred work as possible."""

    def are_alike() -> bool:
        return len({replace(end, is_rendered=False, size=None) for _, end in codes}) == 1

    for catch_up in (ImageState.render, ImageState.materialize):
        if are_alike():
            return codes
        tails = [catch_up(end) for _, end in codes]
        codes = [(head[0] + tail[0], tail[1]) for head, tail in zip(codes, tails, strict=True)]
    if not are_alike():
        raise d.Declined("only some of its draws change the type or the number of channels")
    return codes


@lowers(d.Let, is_lazy=True)
def _lower_let(let: d.Let, image: ImageState, scope: Scope) -> Code:
    """Variables are stored from the end of `frame.values`, out of the parameters' way."""
    instructions, after = lower_reading(let.reading, image, scope)
    free = MAX_VALUES - len(let.values)
    # A nested `Let` is declined too, as its assignment has `MAX_VALUES` parameters.
    if any(len(instruction.parameters) > free for instruction in instructions):
        raise d.Declined(f"its variables and parameters are more than {MAX_VALUES} together")
    assignment = set_parameters(scope.salt, (0,) * free + let.values[::-1])
    return [assignment, *instructions], replace(after, size=let.find_size(image.size))


@lowers(d.BlendChains, is_lazy=True)
def _lower_blend(blend: d.BlendChains, image: ImageState, scope: Scope) -> Code:
    if blend.width * blend.depths[1] > _MAX_OPS:
        raise d.Declined(f"its chains have over {_MAX_OPS} ops in all")
    if not all(map(_keeps_size, blend.ops)):
        raise d.Declined("its ops change the image's size, or blend chains themselves")
    instructions, image = image.materialize()
    instructions.append(mixture.save_version(number=0, count=blend.width + 1))
    for chain in range(blend.width):
        instructions += _lower_chain(blend, image, scope.enter(chain))
        instructions.append(mixture.save_version(number=chain + 1, count=blend.width + 1))
    blending = mixture.blend_versions(
        salt=scope.salt,
        chains=blend.width,
        alpha=blend.alpha,
        rounding=mixture.BlendRounding[blend.rounding.upper()],
        element=image.pixels.element,
    )
    return [*instructions, blending], image


def _keeps_size(reading: d.Reading) -> bool:
    """Whether a reading's result fits the mixture's memory, and leaves that memory alone."""
    return all(
        not isinstance(description, d.BlendChains) and all(map(_keeps_size, description.branches))
        if isinstance(description, d.Branching)
        else description.find_size((2, 3)) == (2, 3) and description.find_size(None) is None
        for description in reading
    )


def _lower_chain(blend: d.BlendChains, image: ImageState, scope: Scope) -> list[Instruction]:
    """Lower the longest chain. A shorter one jumps over its first ops."""
    shortest, longest = blend.depths
    ops = []
    for turn in range(longest):
        instructions, after = lower(d.Choice.evenly(blend.ops), image, scope.enter(turn))
        rendering, after = after.materialize()
        if after.pixels != image.pixels:
            raise d.Declined("its ops change the type or the number of channels")
        ops.append(instructions + rendering)
    code = list(itertools.chain(*ops))
    if shortest == longest:
        return code
    skips = [sum(map(len, ops[: longest - depth])) for depth in range(shortest, longest + 1)]
    draw = draw_picks(d.Choice.evenly([()] * len(skips)), scope.salt, scope.first_pick)
    jump = control.jump_by_pick(pick_index=scope.first_pick, skips=np.array(skips, np.int64))
    return [draw, jump, *code]
