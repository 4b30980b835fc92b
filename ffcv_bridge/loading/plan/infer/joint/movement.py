"""Finds out whether a step moves pixels, by following a mark through it.

The step gets an image twice, with equal draws. The two differ only in a small square whose dark and
bright halves are swapped, so they have the same histogram. Wherever the results differ strongly,
the square has gone.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from ffcv_bridge.adapters.calling.calls import Call, CallFailed, Chain
from ffcv_bridge.adapters.calling.generators import Generators, preserving_rng_state
from ffcv_bridge.compiler.ir.samples import Layout, find_kind, to_array
from ffcv_bridge.compiler.ir.spec import CPU
from ffcv_bridge.loading.plan.actions import CallEach
from ffcv_bridge.loading.plan.context import Context
from ffcv_bridge.loading.plan.graph import Step
from ffcv_bridge.loading.plan.infer.whole_batch import choose_batch_conversion
from ffcv_bridge.loading.runtime.tasks.python import CallOnBatch
from ffcv_bridge.utils.errors import PipelineError
from ffcv_bridge.utils.hashing import hash_name
from ffcv_bridge.utils.trees import copy_sample

_DRAWS = 32
_CORNER = (0.62, 0.8)  # Of the square. Every flip and right angle takes it elsewhere.
_MIN_CONTRAST = 0.2  # Of the result's range. A weaker difference may be noise.
_CORE = 0.75  # Of the largest difference. A blur leaves these pixels inside the square.
_SLACK = 0.15  # The part of the square that may stray without counting as a move.


@dataclass(frozen=True)
class Movement:
    """How a step moves the mark, as measured in pixels or in fractions of the image's sides."""

    moves: bool = False
    is_random: bool = False


@dataclass(frozen=True)
class Movements:
    in_pixels: Movement = Movement()
    in_fractions: Movement = Movement()


@dataclass(frozen=True)
class _Sighting:
    points: np.ndarray  # See `_find_mark`.
    shrinkage: np.ndarray  # The input's height and width, divided by the result's.

    def is_sharp(self, side: int) -> bool:
        """Whether the points still fill a square, whether the image was resized or not."""
        fills_box = len(self.points) > 0.4 * np.prod(np.ptp(self.points, axis=0) + 1)
        return fills_box and len(self.points) * max(self.shrinkage.prod(), 1) > 0.6 * side**2


def follow_mark(context: Context, step: Step) -> Movements:
    """Return what an inferred step does. If it fails on the marked image, that shows nothing."""
    before = step.source.spec
    after = step.spec
    if not (before.layout and after.layout and before.device == after.device == CPU):
        return Movements()
    sample = step.source.probe[0]
    *sides, channels = _to_hwc(sample, before.layout).shape
    if not (size := np.array(sides)).all() or not channels:
        return Movements()
    side = 2 * max(int(size.min()) // 16, 1)
    corner = (size * _CORNER).astype(int)
    images = [_mark(sample, before.layout, corner, side, is_swapped) for is_swapped in (0, 1)]
    apply, generators = _make_caller(context, step)
    sightings = []
    with preserving_rng_state([generators]):
        for draw in range(_DRAWS):
            try:
                results = [_to_hwc(apply(image, draw), after.layout) for image in images]
                again = _to_hwc(apply(images[0], draw), after.layout) if not draw else results[0]
            except (CallFailed, PipelineError, TypeError):
                continue
            if not np.array_equal(again, results[0]):  # Its draws cannot be seeded.
                return Movements()
            sightings.append(_Sighting(_find_mark(*results), size / results[0].shape[:2]))
    return Movements(*(_judge(sightings, corner, side, rescales) for rescales in (False, True)))


def _make_caller(context: Context, step: Step) -> tuple[Callable[[Any, int], Any], Generators]:
    transform = context.prober.copy(step.entry.transform)
    if isinstance(step.action, CallEach):
        chain = Chain([Call(transform, step.action.call.conversion)])

        def call(image: Any, draw: int) -> Any:
            return chain.apply(copy_sample(image), [hash_name(draw)])

        return call, chain.generators
    chain = Chain([Call(transform, choose_batch_conversion(transform, step.source.spec))])
    task = replace(step.get_action(CallOnBatch), chain=chain)

    def run_task(image: Any, draw: int) -> Any:
        chain.generators.seed(hash_name(draw))  # The loader seeds only some whole-batch steps.
        batch = [image] if isinstance(step.source.probe, list) else image[None]
        return context.prober.run_on(2, task, batch, draw=draw)[0]

    return run_task, chain.generators


def _mark(sample: object, layout: Layout, corner: np.ndarray, side: int, is_swapped: int) -> object:
    """Return a copy of the sample with the square painted in its darkest and brightest value."""
    values = to_array(sample).copy()
    pixels = values.transpose(1, 2, 0) if layout == "chw" else values
    dark = values.min()
    bright = values.max()
    colours = [dark, bright if bright != dark else not dark]
    top, left = corner
    pixels[top : top + side, left : left + side] = colours[is_swapped]
    pixels[top : top + side, left : left + side // 2] = colours[1 - is_swapped]
    if isinstance(sample, Image.Image):
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    return torch.from_numpy(values) if isinstance(sample, torch.Tensor) else values


def _to_hwc(image: object, layout: Layout | None) -> np.ndarray:
    if find_kind(image) is None:
        raise TypeError("it is no image")
    values = np.atleast_3d(to_array(image.float() if torch.is_tensor(image) else image))
    is_planar = layout == "chw" and find_kind(image) != "pil"
    return (values.transpose(1, 2, 0) if is_planar else values).astype(np.float32)


def _find_mark(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the centres of the pixels in which the results differ strongly, as (y, x) rows."""
    if one.shape != other.shape or not one.size:
        return np.zeros((0, 2))
    difference = np.abs(one - other).max(axis=2)
    if not difference.max() > _MIN_CONTRAST * np.ptp(one):
        return np.zeros((0, 2))
    return np.argwhere(difference >= _CORE * difference.max()) + 0.5


def _judge(sightings: list[_Sighting], corner: np.ndarray, side: int, rescales: bool) -> Movement:
    """A mark that is missing from a smaller result was cropped away. Otherwise it was erased."""
    centres = []
    moves = False
    for sighting in sightings:
        points = sighting.points * sighting.shrinkage if rescales else sighting.points
        if len(points):
            distances = np.maximum(corner - points, points - corner - side).max(axis=1)
            centres.append(points.mean(axis=0))
            # A blur spreads the mark without shifting it, and erasing shifts it without spreading.
            has_spread = (distances > 1).mean() > _SLACK
            has_shifted = np.abs(centres[-1] - corner - side / 2).max() > _SLACK * side + 1
            has_slipped = has_spread and sighting.is_sharp(side)
            moves |= bool(has_shifted and (has_slipped or distances.min() > side / 2))
        elif (sighting.shrinkage > 1).any():
            moves = True
            centres.append(np.full(2, -side))
    return Movement(moves, moves and bool(np.ptp(centres, axis=0).max() > _SLACK * side + 1))
