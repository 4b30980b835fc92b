"""Inference for a choice that cannot be compiled whole, such as a `RandomApply` of a function."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from ffcv_bridge.calling.calls import Converting
from ffcv_bridge.calling.describing import find_choice
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.ir.descriptions import Choice
from ffcv_bridge.ir.spec import SampleSpec
from ffcv_bridge.kernels.vm.frame import MOST_PICKS
from ffcv_bridge.plan.entries import Draw, Entry, Options
from ffcv_bridge.plan.graph import EachSample, Step
from ffcv_bridge.plan.infer.conversions import Draft
from ffcv_bridge.plan.parse.pipelines import take_apart

Infer = Callable[[Draft, Entry, Step], Step]

# Times the turns. Each is a step, and each uncompiled one a trip to the workers.
_MOST_MEMBERS = 64


def infer_members(
    draft: Draft, entry: Entry, source: Step, given: SampleSpec, after: SampleSpec, infer: Infer
) -> Step | None:
    """Make a step of each member of a choice, which only the samples that draw it go through.

    The others pass it by as they are, so this works only where no member changes the form.
    """
    choice, held = find_choice(entry.transform), source.spec
    if choice is None or choice.count * len(choice.options) > _MOST_MEMBERS:
        return None
    if choice.count > MOST_PICKS:
        return None
    is_held_so = (held.kind == "tensor", held.layout) == (given.kind == "tensor", given.layout)
    if not (is_held_so and held.fits_kernels and not held.is_rescaled and _is_like(after, given)):
        return None
    last, mark = source, len(draft.steps)
    with contextlib.suppress(PipelineError):
        for member in _list_members(entry, choice, given):
            last = infer(draft, member, last)
            is_changed = not _is_like(last.spec, given) or last.spec.is_rescaled
            if is_changed or not isinstance(last.action, EachSample):
                break
        else:
            return None if last is source else last
    del draft.steps[mark:]
    return None


def _list_members(entry: Entry, choice: Choice, given: SampleSpec) -> Iterator[Entry]:
    bare = replace(choice, options=())
    for turn, (number, option) in itertools.product(range(choice.count), enumerate(choice.options)):
        draws = *entry.draws, Draw(entry.name, bare, entry.salt, turn, number)
        members = [each for member in option for each in take_apart(member, Options())]
        for place, (transform, options, _) in enumerate(members):
            if options.input not in (None, given.kind):
                transform = Converting(transform, options.input)
            options = replace(options, input=given.kind, per_sample=True)
            member = *entry.member, turn, number, place
            yield replace(entry, transform=transform, options=options, draws=draws, member=member)


def _is_like(one: SampleSpec, other: SampleSpec) -> bool:
    names = "kind", "layout", "dtype", "device", "pil_mode", "tensor_class", "channels"
    is_like = all(getattr(one, name) == getattr(other, name) for name in names)
    return is_like and len(one.shape) == len(other.shape)
