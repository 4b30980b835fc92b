"""Lowers readings, with their choices, and puts off work on pixels for as long as it can."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffcv_bridge.adapters.base import Declined
from ffcv_bridge.codegen.effects import lower_effect
from ffcv_bridge.codegen.image_state import View
from ffcv_bridge.codegen.terms import list_values, set_values
from ffcv_bridge.hashing import hash_name
from ffcv_bridge.ir import descriptions as d
from ffcv_bridge.ir.expressions import HEIGHT, WIDTH
from ffcv_bridge.kernels.geometry import crops
from ffcv_bridge.kernels.vm import control
from ffcv_bridge.kernels.vm.frame import MOST_PICKS
from ffcv_bridge.kernels.vm.jit import Instruction
from ffcv_bridge.plan.entries import Draw

Code = tuple[list[Instruction], View]  # With the view that it leaves.

_MOST_OPTIONS = 256


@dataclass(frozen=True)
class Drawn:
    """A reading that only the samples which make `draw` go through."""

    draw: Draw
    reading: Sequence[Any]


_KEEP_SIZE = frozenset(
    {
        *(Drawn, d.Choice, d.When, d.Flip, d.Paint, d.GaussianBlur, d.BoxBlur, d.LookUpTable),
        *(d.Scale, d.Enhance, d.Grey, d.TurnHue, d.ShiftHsv),
        *(d.Solarize, d.Posterize, d.AutoContrast, d.Equalize),
    }
)


def list_effects(reading: Sequence[Any]) -> Iterator[d.Description]:
    """Yield the descriptions, at any depth, that are not choices."""
    for each in reading:
        match each:
            case d.Choice(options):
                yield from list_effects([member for option in options for member in option])
            case d.When(_, then, otherwise):
                yield from list_effects(then + otherwise)
            case Drawn(_, inner):
                yield from list_effects(inner)
            case _:
                yield each


def draw_picks(choice: d.Choice, salt: int, slot: int = 0) -> Instruction:
    if slot + choice.count > MOST_PICKS or len(choice.weights) > _MOST_OPTIONS:
        raise Declined(f"it makes over {MOST_PICKS} draws, or has over {_MOST_OPTIONS} options")
    return control.draw_picks(
        salt=salt,
        weights=np.array(choice.weights, np.float64),
        options=len(choice.weights),
        count=choice.count,
        replace=choice.replace,
        sort=choice.sort,
        slot=slot,
    )


@dataclass(frozen=True)
class Lowering:
    effect: Callable[[Any, View, int], list[Instruction]] = lower_effect
    slot: int = 0  # The first of a frame's picks that no choice around this one holds.

    def lower(self, reading: Sequence[Any], view: View, salt: int) -> Code:
        instructions = []
        for number, description in enumerate(reading):
            more, view = self._lower(description, view, hash_name(salt, number))
            instructions += more
            view = replace(view, size=_find_size(description, view.size))
        return instructions, view

    def _lower(self, description: Any, view: View, salt: int) -> Code:
        match description:
            case d.Choice(options):
                return self._choose(description, salt, [options] * description.count, view, salt)
            case Drawn(draw, reading):
                turn: list[Any] = [()] * len(draw.choice.weights)
                turn[draw.option] = reading
                return self._choose(draw.choice, draw.salt, [*[()] * draw.turn, turn], view, salt)
            case d.When(condition, then, otherwise):
                instructions, starts, view = self._branch([then, otherwise], view, salt)
                jump = control.jump_by_value(if_true=starts[0], if_false=starts[1])
                return [set_values(salt, condition), jump, *instructions], view
            case d.Flip(vertical):
                return [crops.flip(vertical=vertical)], replace(view, is_fresh=False)
            case d.RandomWindow((min_scale, max_scale), (min_ratio, max_ratio)):
                scale = {"min_scale": min_scale, "max_scale": max_scale}
                ratio = {"min_ratio": min_ratio, "max_ratio": max_ratio}
                cut = crops.cut_random_window(salt=salt, **scale, **ratio)
                return [cut], replace(view, is_fresh=False)
            case d.Crop(box, border):
                instructions, view = _prepare_border(border, view)
                cut = crops.cut(may_pad=border is not None)
                return [*instructions, set_values(salt, *list_values(box)), cut], view
            case d.Resize(height, width, resampling):
                instructions, view = ([], view) if view.is_fresh else view.render()
                instructions += [set_values(salt, height, width), crops.scale()]
                view = replace(view, is_fresh=False, resampling=resampling)
                # FFCV's resize can fold in no crop and no flip.
                rendering, view = view.render() if resampling.arithmetic == "ffcv" else ([], view)
                return instructions + rendering, view
        instructions, view = view.render()
        instructions += self.effect(description, view, salt)
        if isinstance(description, d.Grey):
            view = replace(view, channels=description.channels or view.channels)
        return instructions, view

    def _choose(
        self, choice: d.Choice, draw_salt: int, turns: Sequence[Any], view: View, salt: int
    ) -> Code:
        """`turns` has the options for each of the choice's draws."""
        if len(turns) == 1 and len(turns[0]) == 1:
            return self.lower(turns[0][0], view, salt)
        instructions = [draw_picks(choice, draw_salt, self.slot)]
        inner = replace(self, slot=self.slot + choice.count)
        for turn, options in enumerate(turns):
            if options:
                more, starts, view = inner._branch(options, view, hash_name(salt, turn))
                skips = np.array(starts, np.int64)
                instructions += [control.jump_by_pick(slot=self.slot + turn, skips=skips), *more]
        return instructions, view

    def _branch(self, options: Sequence[Any], view: View, salt: int) -> tuple[Any, list[int], View]:
        """Return the options' code, where each starts, and the view that all of them leave.

        Each takes over what is pending in the view, and renders it only if they end up unlike.
        """
        codes = [self.lower(each, view, hash_name(salt, n)) for n, each in enumerate(options)]
        if len({replace(end, is_fresh=False, size=None) for _, end in codes}) > 1:
            renderings = [end.render() for _, end in codes]
            codes = [(a[0] + b[0], b[1]) for a, b in zip(codes, renderings, strict=True)]
        ends = [end for _, end in codes]
        if len({end.channels for end in ends}) > 1:
            raise Declined("only some of its draws change the number of channels")
        # Each option that does anything is followed by a jump to the end.
        edges = [0, *itertools.accumulate(len(code) + bool(code) for code, _ in codes)]
        instructions: list[Instruction] = []
        for (code, _), edge in zip(codes, edges[1:], strict=True):
            if code:
                rest = edges[-1] - edge
                instructions += [*code, control.jump_by_value(if_true=rest, if_false=rest)]
        starts = [
            edge if code else edges[-1] for (code, _), edge in zip(codes, edges, strict=False)
        ]
        size = ends[0].size if len({end.size for end in ends}) == 1 else None
        view = replace(ends[0], is_fresh=all(end.is_fresh for end in ends), size=size)
        return instructions, starts, view


def _prepare_border(border: d.Border | None, view: View) -> Code:
    """A view has one border, and only its whole source can be repeated into one."""
    instructions: list[Instruction] = []
    if border is not None:
        fits = view.border in (None, border) if border.mode == "constant" else view.is_fresh
        instructions, view = ([], view) if fits else view.render()
        view.spread(border.fill)
    return instructions, replace(view, is_fresh=False, border=border or view.border)


def _find_size(description: Any, size: tuple[int, int] | None) -> tuple[int, int] | None:
    """The size after a description, if it is known. A choice has already worked out its own."""
    match description:
        case d.Crop(d.Box(height, width)) | d.Resize(height, width) | d.Warp(height, width):
            if isinstance(height, int) and isinstance(width, int):
                return height, width
            return size if height is HEIGHT and width is WIDTH else None
        case d.RandomWindow():
            return None
    if type(description) not in _KEEP_SIZE:  # The result's buffer is sized on the answer.
        raise Declined(f"it is not known what {type(description).__name__} does to the size")
    return size
