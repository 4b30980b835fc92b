"""Lowers AugMix: chains of random ops that all start from one image, and are blended."""

import itertools

import numpy as np

from ffcv_bridge.compiler.codegen.control_flow import draw_picks
from ffcv_bridge.compiler.codegen.dispatch import Scope, lower
from ffcv_bridge.compiler.codegen.image_state import Code, ImageState
from ffcv_bridge.compiler.ir import descriptions as d
from ffcv_bridge.compiler.kernels.colour import mixture
from ffcv_bridge.compiler.kernels.lowering import lowers
from ffcv_bridge.compiler.kernels.vm import control
from ffcv_bridge.compiler.kernels.vm.jit import Instruction

_MAX_OPS = 64  # In all chains together. Each one adds the code of every option to the program.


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
        rounding=mixture.Rounding[blend.rounding.upper()],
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
