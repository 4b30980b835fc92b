"""Inference for a choice that cannot be compiled whole, such as a `RandomApply` of a function."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from ffcv_bridge.adapters.calls import Converting
from ffcv_bridge.adapters.descriptions import Choice
from ffcv_bridge.adapters.reading import find_choice
from ffcv_bridge.errors import PipelineError
from ffcv_bridge.kernels.frame import MOST_PICKS
from ffcv_bridge.plan.forms import Form
from ffcv_bridge.plan.infer.draft import Draft
from ffcv_bridge.plan.read.forest import take_apart
from ffcv_bridge.plan.read.nodes import Draw, Node, Options
from ffcv_bridge.plan.steps import EachSample, Step

Infer = Callable[[Draft, Node, Step], Step]

# Times the turns. Each is a step, and each uncompiled one a trip to the workers.
_MOST_MEMBERS = 64


def infer_members(
    draft: Draft, node: Node, source: Step, given: Form, after: Form, infer: Infer
) -> Step | None:
    """Make a step of each member of a choice, which only the samples that draw it go through.

    The others pass it by as they are, so this works only where no member changes the form.
    """
    choice, held = find_choice(node.transform), source.form
    if choice is None or choice.count * len(choice.options) > _MOST_MEMBERS:
        return None
    if choice.count > MOST_PICKS:
        return None
    is_held_so = (held.kind == "tensor", held.layout) == (given.kind == "tensor", given.layout)
    if not (is_held_so and held.fits_kernels and not held.is_rescaled and _is_like(after, given)):
        return None
    last, mark = source, len(draft.steps)
    with contextlib.suppress(PipelineError):
        for member in _list_members(node, choice, given):
            last = infer(draft, member, last)
            is_changed = not _is_like(last.form, given) or last.form.is_rescaled
            if is_changed or not isinstance(last.action, EachSample):
                break
        else:
            return None if last is source else last
    del draft.steps[mark:]
    return None


def _list_members(node: Node, choice: Choice, given: Form) -> Iterator[Node]:
    bare = replace(choice, options=())
    for turn, (number, option) in itertools.product(range(choice.count), enumerate(choice.options)):
        draws = *node.draws, Draw(node.name, bare, node.salt, turn, number)
        members = [each for member in option for each in take_apart(member, Options())]
        for place, (transform, options, _) in enumerate(members):
            if options.input not in (None, given.kind):
                transform = Converting(transform, options.input)
            options = replace(options, input=given.kind, per_sample=True)
            member = *node.member, turn, number, place
            yield replace(node, transform=transform, options=options, draws=draws, member=member)


def _is_like(one: Form, other: Form) -> bool:
    names = "kind", "layout", "dtype", "device", "pil_mode", "tensor_class", "channels"
    is_like = all(getattr(one, name) == getattr(other, name) for name in names)
    return is_like and len(one.shape) == len(other.shape)
